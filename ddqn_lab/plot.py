"""Plot runs, and print a table of their scores. Runs that differ only in seed are pooled."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, SubFigure

from ddqn_lab.report import Groups, Run, format_table, group_runs, read_run

plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 110})
plt.rcParams["text.parse_math"] = False  # a $ in a directory's name is text
SCORE_STYLE: dict[str, Any] = dict(marker="*", s=130, edgecolors="white", zorder=3)


def draw_curve(axes: Axes, runs: Sequence[Run], column: str, **style: Any) -> None:
    """Draw the median and the range of the runs that reach each step."""
    axes.set_xlabel("Environment steps")
    curves = [series for run in runs if len(series := run.get_series(column))]
    if not curves:
        return
    steps = np.unique(np.concatenate(curves)[:, 0])
    values = np.array([np.interp(steps, item[:, 0], item[:, 1], np.nan, np.nan) for item in curves])
    marker = "." if len(steps) == 1 else ""
    (line,) = axes.plot(steps, np.nanmedian(values, axis=0), marker=marker, **style)
    if len(curves) > 1:
        low = np.nanmin(values, axis=0)
        high = np.nanmax(values, axis=0)
        axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def get_colors(count: int) -> list[str]:
    """Return `count` different colors. Matplotlib's default cycle repeats after 10."""
    if count <= 10:
        return [f"C{index}" for index in range(count)]
    if count <= 20:
        colors = plt.colormaps["tab20"](range(20))
        return list(map(to_hex, itertools.chain(colors[::2], colors[1::2])))[:count]
    return list(map(to_hex, plt.colormaps["turbo"](np.linspace(0, 1, count))))


def draw_task(figure: SubFigure, pools: dict[str, list[Run]], baseline: float | None) -> None:
    """Draw a row of three plots, with its legend below them."""
    greedy_axes, training_axes, value_axes = figure.subplots(1, 3)
    for color, (settings, runs) in zip(get_colors(len(pools)), pools.items(), strict=True):
        label = fill(f"{settings}: {len(runs)} {'seeds' if len(runs) > 1 else 'seed'}", 200)
        draw_curve(greedy_axes, runs, "return", color=color, label=label)
        draw_curve(training_axes, runs, "train_return", color=color)
        draw_curve(value_axes, runs, "q_predicted", color=color)
        draw_curve(value_axes, runs, "q_actual", color=color, linestyle="--")
        steps = [run.get_total("steps", "step") for run in runs]
        scores = np.array([run.get_score() for run in runs], float)  # None becomes NaN
        greedy_axes.scatter(steps, scores, color=color, **SCORE_STYLE)
    greedy_axes.scatter([], [], color="gray", label="a saved model's final score", **SCORE_STYLE)
    if baseline is not None:
        greedy_axes.axhline(baseline, color="black", linestyle=":", label=f"baseline: {baseline:g}")
        training_axes.axhline(baseline, color="black", linestyle=":")
    greedy_axes.set(title="Greedy policy: median and range of the seeds", ylabel="Return")
    training_axes.set(title="Training episodes, with exploration", ylabel="Return")
    value_axes.set(title="First state: predicted (solid), received (dashed)", ylabel="Value")
    figure.legend(loc="outside lower left", frameon=False)


def draw_figure(groups: Groups, title: str | None = None, baseline: float | None = None) -> Figure:
    heights = [5 + 0.25 * len(pools) for pools in groups.values()]
    figure = plt.figure(figsize=(16, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for row, (task, pools) in zip(rows, groups.items(), strict=True):
        heading = f"{title}: {task}" if title and len(groups) > 1 else title or task
        row.suptitle(heading, fontsize="x-large", fontweight="bold")
        draw_task(row, pools, baseline)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="runs, or their parents")
    parser.add_argument("--out", default="runs.png", type=Path, help="output image (runs.png)")
    parser.add_argument("--title", help="the figure's title (the task's name)")
    parser.add_argument("--baseline", type=float, help="a return to mark, such as a heuristic's")
    arguments = parser.parse_args()
    roots = [root.expanduser() for root in arguments.directories]
    paths = sorted({path for root in roots for path in root.rglob("metrics.csv")})
    groups = group_runs([run for path in paths if (run := read_run(path.parent)).columns])
    if not groups:
        parser.error(f"no metrics.csv with a row in {' '.join(map(str, roots))}; train first")
    print(format_table(groups), end="\n\n")
    output_path = arguments.out.expanduser()
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        draw_figure(groups, arguments.title, arguments.baseline).savefig(output_path)
    except (OSError, ValueError) as error:  # ValueError: an unknown image format
        parser.error(f"cannot write --out {output_path}: {error}")
    print(f"Wrote {output_path}")


if __name__ == "__main__":
    main()
