"""Overestimation: from maximization bias on Noise-v0, and from other causes on CartPole."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import study
from study import Result, clear_directory, format_median_and_range, publish_table, run_sweep

from ddqn_lab.plot import draw_curve
from ddqn_lab.report import read_run

METHODS = {"DQN": {}, "Double DQN": dict(double=True), "Two networks": dict(twin=True)}
NOISE: dict[str, dict[str, Any]] = {
    "batch 64, sync every 15": {},
    "batch 8, sync every 100": dict(batch_size=8, sync_every=100),
}
FIRST_RUN: dict[str, dict[str, Any]] = {
    "None": {},
    "`--no-double`": dict(double=False),
    "`--twin`": dict(twin=True),
    "`--layer-norm`": dict(layer_norm=True),
    "`--n-step 5`": dict(n_step=5),
    "`--epsilon-end 1`": dict(epsilon_end=1),
    "`--optimizer adam`": dict(optimizer="adam"),
    "`--huber-delta 1`": dict(huber_delta=1),
}


def format_peaks(runs: list[Result], column: str, digits: int) -> str:
    return format_median_and_range(
        (read_run(run["directory"]).get_series(column)[:, 1].max() for run in runs), digits
    )


def noise() -> None:
    common = dict(env="noise:Noise-v0", lr=0.0005, gamma=0.95, steps=6000, eval_every=500)
    groups = {
        (panel, method): dict(common, **settings, **method_settings)
        for panel, settings in NOISE.items()
        for method, method_settings in METHODS.items()
    }
    results = run_sweep(clear_directory("noise"), groups, range(5))
    rows = [[p, *(format_peaks(results[p, m], "q_predicted", 1) for m in METHODS)] for p in NOISE]
    publish_table("noise", ["Peak prediction", *METHODS], rows)
    figure, grid = plt.subplots(1, len(NOISE), figsize=(11, 4), sharey=True, layout="constrained")
    for axes, panel in zip(grid, NOISE, strict=True):
        for i, method in enumerate(METHODS):
            curves = [read_run(run["directory"]) for run in results[panel, method]]
            draw_curve(axes, curves, "q_predicted", color=f"C{i}", label=method)
            draw_curve(axes, curves, "q_actual", color=f"C{i}", linestyle="--", linewidth=1)
        axes.set_title(f"Noise-v0, {panel}")
    grid[0].set_ylabel("start-state value: predicted (solid), actual (dashed)")
    grid[-1].legend(frameon=False)
    figure.savefig("docs/noise.png")


def first_run() -> None:
    common = dict(double=True, steps=7000, goal=np.inf, eval_episodes=10, row_episodes=1)
    groups = {name: common | change for name, change in FIRST_RUN.items()}
    results = run_sweep(clear_directory("first-run"), groups, range(5))
    rows = [
        [n, format_peaks(r, "q_predicted", 0), format_peaks(r, "return", 0)]
        for n, r in results.items()
    ]
    publish_table("first-run", ["Change", "Peak prediction", "Best return"], rows)


if __name__ == "__main__":
    study.main(first_run, noise)
