import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import make_test_config
from torch import nn

import ddqn
import ddqn_lab as lab
from test_ddqn import StepCounterEnv

plot = pytest.importorskip("ddqn_lab.plot", reason="needs the plot extra")


def write_metrics(name, content):
    Path(name).mkdir()
    Path(name, "metrics.csv").write_bytes(content)
    return Path(name)


def list_pools():
    groups = plot.group_runs(sorted(Path().glob("*/[01]")))
    return sorted(runs for variants in groups.values() for runs in variants.values())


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


def test_group_runs_compares_each_setting_a_constant_number_of_times(monkeypatch):
    comparisons = []

    class CountingString(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    monkeypatch.setattr(plot, "read_variant", lambda path: {"env": CountingString("env")})
    run_count = 1000
    plot.group_runs([Path(str(index)) for index in range(run_count)])
    assert len(comparisons) < 10 * run_count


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
    figure = plot.draw_figure([write_metrics("a", b"step,return\n1,2\n2,4\n")])
    figure.draw_without_rendering()
    legend = figure.subfigs[0].legends[0].get_window_extent()
    assert not any(legend.overlaps(axes.get_window_extent()) for axes in figure.axes)


def test_read_series_skips_damaged_and_incomplete_rows():
    run = write_metrics("killed", b"step,return\n1,2\n\xff\x00\n2,40\n3,6")
    expected_points = [[1, 2], [2, 40]]
    assert plot.read_series(run, "return").tolist() == expected_points


def test_main_draws_damaged_runs_into_a_new_directory(monkeypatch):
    (write_metrics("damaged $^$", b"step,return\n1,2\n") / "model.pt").write_bytes(b"PK")
    write_metrics("empty", b"")
    monkeypatch.setattr(sys, "argv", ["plot.py", ".", "--out", "new/runs.png"])
    plot.main()
    assert Path("new/runs.png").read_bytes().startswith(b"\x89PNG")
