"""Runs grouped by their settings, and the table of their saved models' scores."""

import csv
import math
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddqn_lab.config import OUTPUT_FIELDS, PRESETS, Config
from ddqn_lab.errors import InputError
from ddqn_lab.storage.directory import convert_to_json, read_summary
from ddqn_lab.storage.models import read_model

FINISHED = "solved", "out of steps", "stopped"  # the endings that have a final score
T_QUANTILES = 12.706, 4.303, 3.182, 2.776  # of Student's t at 97.5%, from 1 degree of freedom
PRESET_SETTINGS = {
    name: convert_to_json(asdict(Config(**PRESETS.get(name, {})))) for name in ("", *PRESETS)
}


class Run(NamedTuple):
    directory: Path
    columns: dict[str, np.ndarray]  # of metrics.csv
    summary: dict[str, Any]  # result.json, or for the reference its model's metadata

    def get_series(self, column: str) -> np.ndarray:
        """Return the rows of (step, value) in which both are finite."""
        if not {"step", column} <= self.columns.keys():
            return np.zeros((0, 2))
        table = np.column_stack([self.columns["step"], self.columns[column]])
        return table.compress(np.isfinite(table).all(axis=1), axis=0)

    def get_total(self, key: str, column: str) -> float:
        return float(self.summary.get(key, self.columns.get(column, [math.nan])[-1]))

    def get_score(self) -> float | None:
        return float(self.summary["return_mean"]) if self.summary.get("ended") in FINISHED else None


type Groups = dict[str, dict[str, list[Run]]]  # by task, and then by label


def read_run(directory: Path) -> Run:
    text = (directory / "metrics.csv").read_text(encoding="utf-8", errors="replace")
    header, *lines = text.split("\n")
    names = next(csv.reader([header]), [])
    rows = []
    for line in lines[:-1]:  # the last is empty, or was only partly written
        with suppress(ValueError):  # a damaged row
            rows.append(np.array(line.split(","), float).reshape(len(names)))
    summary = read_summary(directory)
    if "config" not in summary:
        with suppress(InputError):
            summary = {"config": convert_to_json(read_model(directory)["config"])}
    return Run(directory, dict(zip(names, np.transpose(rows), strict=False)), summary)


def describe_settings(summary: dict[str, Any]) -> tuple[str, ...]:
    """Return the fewest flags that give a run's settings, apart from its task and seed."""
    ignored = "env", "seed", *OUTPUT_FIELDS
    settings = {name: item for name, item in summary["config"].items() if name not in ignored}
    if summary.get("init_from"):
        settings["init_from"] = summary["init_from"]
    candidates = []
    for preset, defaults in PRESET_SETTINGS.items():
        changed = {name: item for name, item in settings.items() if item != defaults.get(name)}
        flags = [f"--preset {preset}"] if preset else []
        candidates.append((*flags, *map(format_flag, changed, changed.values(), strict=False)))
    return min(candidates, key=len)


def format_flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    return " ".join([f"--{name}", *map(str, value if isinstance(value, list) else [value])])


def group_runs(runs: Sequence[Run]) -> Groups:
    """Pool the runs that differ only in seed. Those without settings are alone."""
    pools: dict[str, dict[Any, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if config := run.summary.get("config"):
            task = run.summary.get("task") or config.get("env") or "Custom environment"
            pools[task][describe_settings(run.summary), run.summary.get("setup")].append(run)
        else:
            pools[str(run.directory)][(), None].append(run)
    return {task: label_pools(task_pools) for task, task_pools in pools.items()}


def label_pools(pools: dict[Any, list[Run]]) -> dict[str, list[Run]]:
    """Label each pool by its flags, and by its directories too if only its code sets it apart."""
    pool_counts = Counter(flags for flags, _ in pools)
    labeled: dict[str, list[Run]] = {}
    for (flags, _), runs in pools.items():
        label = " ".join(flags) or "default settings"
        if pool_counts[flags] > 1:
            prefix = os.path.commonprefix([str(run.directory) for run in runs])
            label += f" in {prefix}{'*' if len(runs) > 1 else ''}"
        labeled[f"{label} ({len(labeled) + 1})" if label in labeled else label] = runs
    return labeled


def compute_confidence_radius(values: Sequence[float]) -> float:
    """Return half the width of the 95% confidence interval of the mean of two or more values."""
    freedom = len(values) - 1
    quantile = 1.96 + 2.37 / freedom + 3.4 / freedom**2  # within 0.1% from 5 degrees of freedom
    if freedom <= len(T_QUANTILES):
        quantile = T_QUANTILES[freedom - 1]
    return quantile * statistics.stdev(values) / math.sqrt(len(values))


def format_table(groups: Groups) -> str:
    rows = [["Task", "Settings", "Seeds", "Score", "95% interval", "Steps", "Seconds"], ["---"] * 7]
    for task, pools in groups.items():
        rows += [[task, label, *format_pool(runs)] for label, runs in pools.items()]
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    return "\n".join(f"| {line} |" for line in lines)


def format_pool(runs: Sequence[Run]) -> list[str]:
    """An interrupted run and a run of the reference have no final score, and so add none."""
    scores = [score for run in runs if (score := run.get_score()) is not None]
    seeds = str(len(runs)) if len(scores) == len(runs) else f"{len(runs)} ({len(scores)} scored)"
    mean = statistics.fmean(scores) if scores else math.nan
    interval = ""
    if len(scores) > 1:
        radius = compute_confidence_radius(scores)
        interval = f"{mean - radius:.5g} to {mean + radius:.5g}"
    steps = statistics.fmean(run.get_total("steps", "step") for run in runs)
    seconds = statistics.fmean(run.get_total("seconds", "seconds") for run in runs)
    return [seeds, f"{mean:.5g}" if scores else "", interval, f"{steps:,.0f}", f"{seconds:.1f}"]
