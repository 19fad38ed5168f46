"""Ablations of Double DQN on MinAtar's Breakout, and every variant on CartPole."""

from typing import Any

import matplotlib.pyplot as plt
import study
from study import (
    Result,
    clear_directory,
    format_median_and_range,
    format_solved_count,
    publish_table,
    run_sweep,
)

from ddqn_lab import PRESETS
from ddqn_lab.plot import draw_curve
from ddqn_lab.report import read_run

STEPS = 300_000
DOUBLE_DQN = dict(
    env="games:MinAtar/Breakout-v0", double=True, steps=STEPS, num_envs=8, epsilon_end=0.1,
    batch_size=32, hidden=(128, 64), optimizer="adam", lr=0.001, eval_every=20_000,
    eval_envs=25,
)  # fmt: skip
ABLATIONS: dict[str, dict[str, Any]] = {
    "Double DQN": {},
    "Without Double": dict(double=False),
    "Without the target network": dict(sync_every=1),
    "Without replay": dict(buffer_size=32, warmup=0),  # the same batch size, of the newest steps
}
MAIN_VARIANTS = {"`--double`": dict(double=True), "`--preset dqn`": PRESETS["dqn"]}
OTHER_VARIANTS: dict[str, dict[str, Any]] = {
    "`--twin`": dict(twin=True),
    **{f"`--preset {name}`": PRESETS[name] for name in ("polyak", "fitted", "parallel", "online")},
}


def compute_late_mean(run: Result, column: str) -> float:
    """Return the mean over the last third of a run, since one evaluation is noisy."""
    steps, values = read_run(run["directory"]).get_series(column).T
    return float(values[steps > STEPS * 2 / 3].mean())


def stabilizers() -> None:
    groups = {name: DOUBLE_DQN | ablation for name, ablation in ABLATIONS.items()}
    results = run_sweep(clear_directory("stabilizers"), groups, range(5))
    rows = []
    figure, grid = plt.subplots(2, 4, figsize=(12, 5.2), sharex=True, sharey="row")
    for (top, bottom), (name, runs) in zip(grid.T, results.items(), strict=True):
        returns = [
            format_median_and_range(compute_late_mean(run, c) for run in runs)
            for c in ("train_return", "return")
        ]
        gap = format_median_and_range(
            compute_late_mean(run, "q_predicted") - compute_late_mean(run, "q_actual")
            for run in runs
        )
        rows.append([name, *returns, gap])
        curves = [read_run(run["directory"]) for run in runs]
        draw_curve(top, curves, "train_return", color="C0")
        draw_curve(bottom, curves, "q_predicted", color="C3", label="predicted")
        draw_curve(bottom, curves, "q_actual", color="C2", label="actual")
        top.set(title=name, xlabel="", xticks=range(0, STEPS + 1, 150_000))
    grid[0, 0].set_ylabel("return in training")
    grid[1, 0].set_ylabel("value of the start state")
    grid[1, 0].legend(frameon=False)
    figure.tight_layout()
    figure.savefig("docs/stabilizers.png")
    header = ["Agent", "Return in training", "Greedy return", "Predicted − actual"]
    publish_table("stabilizers", header, rows)


def cartpole() -> None:
    results: dict[str, list[Result]] = {}
    for name, methods, seeds in ("classic", MAIN_VARIANTS, 10), ("others", OTHER_VARIANTS, 5):
        results |= run_sweep(clear_directory(name), methods, range(seeds))
    rows = [
        [name, format_solved_count(runs), study.format_median_steps(runs)]
        for name, runs in results.items()
    ]
    publish_table("methods", ["Flags", "Solved", "Median steps"], rows)


if __name__ == "__main__":
    study.main(stabilizers, cartpole)
