import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import make_fast_config, make_test_config
from torch import nn

import ddqn
import ddqn_lab as lab
from ddqn_lab import report
from ddqn_lab.storage.directory import convert_to_json
from test_ddqn import StepCounterEnv

plot = pytest.importorskip("ddqn_lab.plot", reason="needs the plot extra")


def write_metrics(name, content):
    Path(name).mkdir()
    Path(name, "metrics.csv").write_bytes(content)
    return report.read_run(Path(name))


def list_pools():
    groups = report.group_runs(list(map(report.read_run, sorted(Path().glob("*/[01]")))))
    pools = [runs for task_pools in groups.values() for runs in task_pools.values()]
    return sorted([run.directory for run in runs] for runs in pools)


def test_group_runs_pools_runs_that_differ_only_in_seed():
    variants = {  # name: (settings, hooks)
        "default": ({}, {}),
        "double": (dict(double=True), {}),
        "network": ({}, dict(make_network=lambda *_: nn.Linear(4, 2))),
        "loop": ({}, dict(loop=partial(lab.learn))),
        "short": ({}, dict(make_env=partial(StepCounterEnv, 3))),
        "long": ({}, dict(make_env=partial(StepCounterEnv, 4))),
        "tuned": ({}, dict(init_from="default/0")),
    }
    for name, (settings, hooks) in variants.items():
        for seed in 0, 1:
            config = make_test_config(seed=seed, steps=5, checkpoint_seconds=seed, **settings)
            lab.train(config, out=f"{name}/{seed}", **hooks)
    assert list_pools() == [[Path(name, "0"), Path(name, "1")] for name in sorted(variants)]


def test_group_runs_pools_the_references_runs_by_settings():
    for double in False, True:
        for seed in 0, 1:
            ddqn.train(ddqn.Config(seed=seed, steps=1, double=double), f"{double}/{seed}")
    assert list_pools() == [[Path(name, "0"), Path(name, "1")] for name in ("False", "True")]


@pytest.mark.parametrize("count", [10, 12, 25])
def test_get_colors_are_distinct(count):
    assert len(set(map(plot.to_hex, plot.get_colors(count)))) == count


def test_draw_curve_is_the_median_of_the_runs_that_reach_each_step():
    runs = [
        write_metrics("a", b"step,return\n1,100\n"),
        write_metrics("b", b"step,return\n1,2\n2,4\n3,6\n"),
        write_metrics("c", b"step,return\n1,3\n2,6\n"),
    ]
    axes = plot.plt.figure().subplots()
    plot.draw_curve(axes, runs, "return")
    expected_points = [[1, 3], [2, 5], [3, 6]]
    assert axes.lines[0].get_xydata().tolist() == expected_points


def test_draw_figure_legend_covers_no_axes():
    figure = plot.draw_figure(report.group_runs([write_metrics("a", b"step,return\n1,2\n2,4\n")]))
    figure.draw_without_rendering()
    legend = figure.subfigs[0].legends[0].get_window_extent()
    assert not any(legend.overlaps(axes.get_window_extent()) for axes in figure.axes)


def test_read_run_skips_damaged_and_incomplete_rows():
    run = write_metrics("killed", b"step,return\n1,2\n\xff\x00\n2,40\n3,6")
    expected_points = [[1, 2], [2, 40]]
    assert run.get_series("return").tolist() == expected_points


def test_main_draws_damaged_runs_into_a_new_directory(monkeypatch):
    (write_metrics("damaged $^$", b"step,return\n1,2\n").directory / "model.pt").write_bytes(b"PK")
    write_metrics("empty", b"")
    monkeypatch.setattr(sys, "argv", ["plot.py", ".", "--out", "new/runs.png"])
    plot.main()
    assert Path("new/runs.png").read_bytes().startswith(b"\x89PNG")


def make_scored_run(name, score, ended="out of steps", setup="a", **settings):
    config = convert_to_json(asdict(make_fast_config(env="", **settings)))
    summary = dict(ended=ended, return_mean=score, steps=100, seconds=2, setup=setup)
    columns = {"step": np.array([50, 100]), "return": np.array([7, -92])}
    return report.Run(Path(name), columns, summary | dict(config=config, task="BatteryEnv"))


def make_scored_groups():
    runs = [make_scored_run(f"a{seed}", score, seed=seed) for seed, score in enumerate([1, 2, 6])]
    runs.append(make_scored_run("b0", 769, lr=0.1, hidden=(3, 4), layer_norm=False))
    runs.append(make_scored_run("b1", 9, "running", lr=0.1, hidden=(3, 4), layer_norm=False))
    return report.group_runs(runs)


def test_table_has_the_mean_and_interval_of_the_final_scores():
    assert report.format_table(make_scored_groups()).splitlines()[2:] == [
        "| BatteryEnv | --preset fast | 3 | 3 | -3.5729 to 9.5729 | 100 | 2.0 |",
        "| BatteryEnv | --preset fast --hidden 3 4 --lr 0.1 --no-layer-norm | 2 (1 scored) | 769 "
        "|  | 100 | 2.0 |",
    ]


@pytest.mark.parametrize("count, quantile", [(2, 12.706), (5, 2.776), (6, 2.571), (21, 2.086)])
def test_confidence_radius_uses_students_t(count, quantile):
    values = list(range(count))
    expected = quantile * np.std(values, ddof=1) / count**0.5
    assert report.compute_confidence_radius(values) == pytest.approx(expected, rel=0.001)


def test_labels_name_the_directories_of_runs_that_differ_only_in_code():
    runs = [make_scored_run(f"{code}_{seed}", 0, setup=code) for code in "ab" for seed in (0, 1)]
    expected = ["--preset fast in a_*", "--preset fast in b_*"]
    assert list(report.group_runs(runs)["BatteryEnv"]) == expected


def test_figure_has_the_title_the_baseline_and_the_saved_models_scores():
    (row,) = plot.draw_figure(make_scored_groups(), title="Battery", baseline=5).subfigs
    labels = [text.get_text() for text in row.legends[0].texts]
    assert (row.get_suptitle(), labels[0], labels[-1]) == (
        "Battery", "--preset fast: 3 seeds", "baseline: 5"
    )  # fmt: skip
    points = [point for item in row.axes[0].collections for point in item.get_offsets().tolist()]
    assert [100, 769] in points
