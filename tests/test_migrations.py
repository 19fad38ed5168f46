"""Checkpoints of format 1 resume whole. Released models are in test_models.py."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import MODELS
from pytest import approx
from released_runs import RUNS, summarize_agent

import ddqn_lab as lab

EXPECTED = json.loads((MODELS / "acaee29-checkpoints.json").read_bytes())


class AgentRecorder(lab.Callback):
    def __init__(self, saved_row_count):
        self.saved_row_count = saved_row_count

    def on_training_start(self, trainer):
        self.saved = summarize_agent(trainer, self.saved_row_count)

    def on_training_end(self, result, error):
        self.final = summarize_agent(self.trainer)


def resume_released_run(name):
    if dependency := dict(games="minatar", atari="ale_py").get(name):
        pytest.importorskip(dependency, reason=f"needs the {name} extra")
    settings, get_hooks = RUNS[name]
    Path("run").mkdir()
    shutil.copy(MODELS / f"acaee29-{name}-checkpoint.pt", "run/checkpoint.pt")
    recorder = AgentRecorder(EXPECTED[name]["saved"]["counters"][2])
    config = lab.Config(**settings)
    lab.train(config, out="run", resume=True, callbacks=[recorder], **get_hooks())
    return recorder


def assert_summaries_match(actual, expected):
    assert actual["counters"] == expected["counters"]
    assert actual["replay"] == approx(expected["replay"], rel=1e-4)
    assert actual["weights"] == approx(expected["weights"], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "atari"])
def test_released_checkpoint_has_its_replay_weights_and_counters(name):
    assert_summaries_match(resume_released_run(name).saved, EXPECTED[name]["saved"])


def test_released_atari_checkpoint_has_its_replay_weights_and_counters():
    """Its episodes restart, which adds the steps of its n-step windows to replay."""
    summary = resume_released_run("atari").saved
    assert summary["weights"] == approx(EXPECTED["atari"]["saved"]["weights"])
    assert summary["replay"] == approx(EXPECTED["atari"]["saved"]["replay"])
    steps, updates, _, _ = EXPECTED["atari"]["saved"]["counters"]
    assert summary["counters"] == [steps, updates, steps, steps]


@pytest.mark.parametrize("name", ["fast", "twin", "async", "stack", "shop", "prioritized", "taxi"])
def test_released_checkpoint_continues_as_it_did_in_its_release(name):
    assert_summaries_match(resume_released_run(name).final, EXPECTED[name]["final"])
