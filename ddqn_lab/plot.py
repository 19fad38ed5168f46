"""Plot runs: returns, and predicted against actual value. Seeds of one variant are pooled."""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ddqn_lab.config import OUTPUT_FIELDS
from ddqn_lab.errors import InputError
from ddqn_lab.serialization import read_model

plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 110})
plt.rcParams["text.parse_math"] = False  # a $ in a directory's name is text


def read_series(run_directory: Path, column: str) -> np.ndarray:
    """Return rows of (step, value), without those that are incomplete or damaged."""
    text = (run_directory / "metrics.csv").read_text(encoding="utf-8", errors="replace")
    header, *lines = text.split("\n")
    names = header.split(",")
    points = []
    for line in lines[:-1]:  # the last is empty, or was only partly written
        cells = line.split(",")
        if len(cells) != len(names):
            continue
        try:
            points.append((float(cells[names.index("step")]), float(cells[names.index(column)])))
        except ValueError:  # not a number, or no such column
            continue
    table = np.array(points).reshape(-1, 2)
    finite_rows: np.ndarray = table[np.isfinite(table).all(axis=1)]
    return finite_rows


def draw_curve(axes: Axes, run_directories: Sequence[Path], column: str, **style: Any) -> None:
    """Draw the median and range of the runs that reach each step, and a dot at each run's end."""
    axes.set_xlabel("environment steps")
    all_series = (read_series(directory, column) for directory in run_directories)
    runs = [series for series in all_series if len(series)]
    if not runs:
        return
    steps = np.unique(np.concatenate(runs)[:, 0])
    values = np.array([np.interp(steps, run[:, 0], run[:, 1], np.nan, np.nan) for run in runs])
    (line,) = axes.plot(steps, np.nanmedian(values, axis=0), **style)
    if len(runs) > 1:
        low = np.nanmin(values, axis=0)
        high = np.nanmax(values, axis=0)
        axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    last_points = np.array([run[-1] for run in runs])
    axes.scatter(last_points[:, 0], last_points[:, 1], s=9, color=line.get_color())


def read_variant(run_directory: Path) -> dict[str, str]:
    """Return what identifies a run, except its seed. Without a valid model.pt, it is unique."""
    try:
        model = read_model(run_directory)
    except InputError:
        return {"env": str(run_directory)}
    setup = model.get("setup")  # the reference has none
    settings = dict(model["config"], setup=setup, init_from=model.get("init_from"))
    settings["env"] = settings.get("env") or f"factory {setup}"
    ignored = "seed", *OUTPUT_FIELDS
    return {name: str(value) for name, value in settings.items() if name not in ignored}


def group_runs(run_directories: Sequence[Path]) -> dict[str, dict[str, list[Path]]]:
    """Group runs by environment, and then by the settings that vary within that environment."""
    variants = {directory: read_variant(directory) for directory in run_directories}
    values = defaultdict(set)  # by environment and setting
    for variant in variants.values():
        for name, value in variant.items():
            values[variant["env"], name].add(value)
    groups: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for directory, variant in variants.items():
        env = variant["env"]
        varied_names = [name for name in variant if len(values[env, name]) > 1]
        label = " ".join(f"{name}={variant[name]}" for name in varied_names)
        groups[env][label].append(directory)
    return groups


def get_colors(count: int) -> list[str]:
    """Return `count` different colors. Matplotlib's default cycle repeats after 10."""
    if count <= 10:
        return [f"C{index}" for index in range(count)]
    if count <= 20:
        colors = plt.colormaps["tab20"](range(20))
        return list(map(to_hex, itertools.chain(colors[::2], colors[1::2])))[:count]
    return list(map(to_hex, plt.colormaps["turbo"](np.linspace(0, 1, count))))


def draw_figure(run_directories: Sequence[Path]) -> Figure:
    """Draw a row of three plots per environment, with its legend below them."""
    groups = group_runs(run_directories)
    heights = [4.5 + 0.25 * len(variants) for variants in groups.values()]
    figure = plt.figure(figsize=(16, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for row, (env, variants) in zip(rows, groups.items(), strict=True):
        greedy_axes, training_axes, value_axes = row.subplots(1, 3)
        colors = get_colors(len(variants))
        for color, (settings, runs) in zip(colors, variants.items(), strict=True):
            label = fill(f"{settings} ({len(runs)} like {runs[0].name})".strip(), 200)
            draw_curve(greedy_axes, runs, "return", color=color, label=label)
            draw_curve(training_axes, runs, "train_return", color=color)
            draw_curve(value_axes, runs, "q_predicted", color=color)
            draw_curve(value_axes, runs, "q_actual", color=color, linestyle="--")
        greedy_axes.set_title(f"{env}: greedy return")
        training_axes.set_title("Return of the training episodes")
        value_axes.set_title("Start-state value: predicted (solid), actual (dashed)")
        row.legend(loc="outside lower left", fontsize="small", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="runs, or their parents")
    parser.add_argument("--out", default="runs.png", type=Path, help="output image (runs.png)")
    arguments = parser.parse_args()
    paths = {path for root in arguments.directories for path in root.rglob("metrics.csv")}
    runs = [path.parent for path in sorted(paths) if len(read_series(path.parent, "return"))]
    if not runs:
        names = " ".join(map(str, arguments.directories))
        parser.error(f"no metrics.csv with an evaluation in {names}; train first")
    output_path = arguments.out.expanduser()
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        draw_figure(runs).savefig(output_path)
    except (OSError, ValueError) as error:  # ValueError: an unknown image format
        parser.error(f"cannot write --out {output_path}: {error}")
    print(f"Wrote {output_path}")


if __name__ == "__main__":
    main()
