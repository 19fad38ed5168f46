import os
import time
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from helpers import (
    assert_same_weights,
    make_fault_injector,
    make_test_config,
    read_rows,
    read_summary,
    train_and_get_log,
)

import ddqn_lab as lab
from ddqn_lab.training.callbacks import format_summary
from test_ddqn import StepCounterEnv

# The console


@pytest.mark.parametrize(
    "settings, method",
    [({}, "DQN"), ({"double": True}, "Double DQN"), ({"twin": True}, "Twin DQN")],
)
def test_console_logger_names_method_task_and_goal(settings, method):
    lines = train_and_get_log(make_test_config(steps=1, **settings), out="run")
    assert lines[0] == f"{method} on CartPole-v1, goal 475, output in run"


def test_console_logger_says_when_there_is_no_goal():
    assert "no goal" in train_and_get_log(make_test_config(), StepCounterEnv)[0]


def test_console_logger_prints_the_columns_of_the_csv_file():
    _, header, line, *_ = train_and_get_log(make_test_config(), StepCounterEnv, out="run")
    printed = dict(zip(header.split(), map(float, line.replace("/60", "").split()), strict=True))
    (row,) = read_rows()
    assert printed == pytest.approx(
        {name: float(text) for name, text in row.items()}, abs=0.051, nan_ok=True
    )


def test_console_logger_marks_a_row_with_a_cut_episode():
    lines = train_and_get_log(make_test_config(steps=1), partial(StepCounterEnv, 1001))
    assert lines[2].endswith("  cut")


def test_console_logger_prints_warnings():
    lines = train_and_get_log(make_test_config(warmup=99), StepCounterEnv)
    assert lines[-2].startswith("warning: no update")


def test_console_logger_reports_progress_of_a_slow_evaluation(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", count().__next__)  # a second per call
    lines = train_and_get_log(make_test_config(steps=30), partial(StepCounterEnv, 30))
    assert sum(line.startswith("evaluating") for line in lines) > 10


@pytest.mark.parametrize(
    "solved, goal, expected_status",
    [
        (True, 1, "Solved"),
        (False, float("inf"), "Finished"),
        (False, 2, "Too close to call"),
        (False, 3, "Not solved"),
    ],
)
def test_format_summary_gives_the_status(solved, goal, expected_status):
    score = lab.Score(return_mean=2)
    result = lab.TrainResult(None, [], solved, steps=60, seconds=1.5, score=score, warnings=[])
    assert format_summary(result, goal) == f"{expected_status} after 60 steps and 1.5 s: {score}"


def test_progress_bar_shows_rate_time_remaining_and_return(capsys):
    lab.train(make_test_config(eval_every=30), StepCounterEnv, callbacks=[lab.ProgressBar()])
    last_bar = [line for line in capsys.readouterr().err.split("\r") if line.strip()][-1]
    assert all(text in last_bar for text in ("/60", "<00:0", "step/s, return 5]"))


# Files


def test_train_writes_four_files():
    lab.train(make_test_config(), out="nested/run")
    expected = ["checkpoint.pt", "metrics.csv", "model.pt", "result.json"]
    assert sorted(os.listdir("nested/run")) == expected


def test_csv_logger_writes_the_rows_of_the_result():
    result = lab.train(make_test_config(eval_every=20), out="run")
    assert read_rows() == [{name: str(row[name]) for name in row} for row in result.metrics]


@pytest.mark.parametrize("goal, ended", [(5, "solved"), (6, "out of steps")])
def test_model_saver_writes_the_fields_of_the_result(goal, ended):
    result = lab.train(make_test_config(goal=goal, eval_episodes=30), StepCounterEnv, out="run")
    expected = dict(ended=ended, solved=result.solved, steps=result.steps, seconds=result.seconds)
    assert (
        read_summary().items()
        >= (expected | result.score._asdict() | {"returns": [5] * 30}).items()
    )


def test_model_saver_writes_the_config_as_strict_json():
    config = make_test_config()
    lab.train(config, out="run")
    as_json = dict(hidden=[8], huber_delta="Infinity", max_grad_norm="Infinity")
    assert read_summary()["config"] == asdict(config) | as_json


@pytest.mark.parametrize("step, expected_saved_steps", [(1, 0), (45, 30)])
def test_model_saver_keeps_the_files_current_during_a_run(step, expected_saved_steps):
    summaries = []

    def read_run():
        lab.load("run", StepCounterEnv)
        summaries.append(read_summary())

    make_collector = make_fault_injector(step, read_run)
    lab.train(
        make_test_config(eval_every=30), StepCounterEnv, out="run", make_collector=make_collector
    )
    assert summaries[0].items() >= dict(ended="running", steps=expected_saved_steps).items()


def test_tensorboard_logger_writes_each_row_once_across_a_resume():
    module = pytest.importorskip(
        "tensorboard.backend.event_processing.event_accumulator", reason="needs tensorboard"
    )
    make_config = partial(make_test_config, eval_every=20, tensorboard=True)
    lab.train(make_config(steps=40), out="run")
    result = lab.train(make_config(steps=60), out="run", resume=True)
    events = module.EventAccumulator("run").Reload().Scalars("return")
    expected = [(row["step"], row["return"]) for row in result.metrics]
    assert [(event.step, event.value) for event in events] == expected


class SuccessReporter(StepCounterEnv):
    """Reports success only after 45 steps, so that the first row lacks the column."""

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"is, success": True} if self.t == 5 and len(self.actions) > 45 else {}


def test_metrics_saver_adds_a_column_that_appears_late():
    config = make_test_config(steps=100, eval_every=10, num_envs=2)
    result = lab.train(config, SuccessReporter, out="run")
    expected = [str(row.get("info/is, success", "nan")) for row in result.metrics]
    assert [row["info/is, success"] for row in read_rows()] == expected
    assert {"nan", "1.0"} == set(expected)


def fail_replace(monkeypatch, name, failing_calls):
    original = os.replace
    calls = count(1)

    def replace(source, destination):
        if Path(destination).name == name and next(calls) in failing_calls:
            raise PermissionError("the file is open in another program")
        original(source, destination)

    monkeypatch.setattr(os, "replace", replace)


def test_run_survives_one_failed_write_of_the_model(monkeypatch):
    fail_replace(monkeypatch, "model.pt", failing_calls=[2])
    result = lab.train(make_test_config(eval_every=20), out="run")
    assert result.warnings[0].startswith("no new model.pt")
    assert_same_weights(lab.load("run")[0], result.network)


def test_summary_has_the_warning_of_a_failed_last_checkpoint(monkeypatch):
    fail_replace(monkeypatch, "checkpoint.pt", failing_calls=[2])
    lab.train(make_test_config(), out="run")
    assert read_summary()["warnings"][-1].startswith("no new checkpoint.pt")
