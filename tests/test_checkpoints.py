import copy
import errno
import math
import shutil
import signal
import threading
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    MODELS,
    RandomObservationEnv,
    make_fault_injector,
    make_test_config,
    read_files,
    read_rows,
    read_summary,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prioritized import PrioritizedAgent
from torch import nn

import ddqn_lab as lab
from ddqn_lab.storage import checkpoints
from ddqn_lab.training.resuming import INEXACT_RESUME
from test_ddqn import StepCounterEnv


class NoisyAgent(lab.Agent):
    """Draws from torch's generator outside the base class's `update`."""

    def update(self, batch):
        return super().update(batch._replace(states=batch.states + torch.randn(1) / 100))


def make_dropout_network(shape, action_count):
    return nn.Sequential(nn.Linear(*shape, 8), nn.Dropout(), nn.Linear(8, action_count))


STEPS = 120
VARIANTS = {  # name: (settings, hooks)
    "default": ({}, {}),
    "fast": (dict(num_envs=4, n_step=3, auto_scale=True, optimizer="adam", buffer_size=50), {}),
    "repeats and average": (dict(num_envs=2, max_repeat=9, average_steps=10), {}),
    "twin": (dict(twin=True, sync_every=3, eval_envs=1, average_steps=4), {}),
    "prioritized": (dict(buffer_size=40), dict(make_agent=PrioritizedAgent)),
    "prioritized twin": (dict(twin=True, sync_every=2), dict(make_agent=PrioritizedAgent)),
    "stochastic": (
        dict(env="FrozenLake-v1"),
        dict(make_agent=NoisyAgent, make_network=make_dropout_network),
    ),
}


def train_variant(name, out, resume=False, checkpoint_seconds=300, steps=STEPS, **extra_hooks):
    variant_settings, hooks = VARIANTS[name]
    common = dict(
        steps=steps, eval_every=20, epsilon_steps=100, checkpoint_seconds=checkpoint_seconds
    )
    config = make_test_config(**common, **variant_settings)
    return lab.train(config, out=out, resume=resume, **hooks, **extra_hooks)


def read_outcome(directory):
    """Return all that a run has produced, except its timing."""
    rows = [row | {"seconds": None} for row in read_rows(directory)]
    summary = read_summary(directory) | dict.fromkeys(["seconds", "setup", "config", "warnings"])
    weights = torch.load(f"{directory}/model.pt")["weights"]
    agent = torch.load(f"{directory}/checkpoint.pt", weights_only=True)["trainer"]["agent"]
    online_weights = agent.get("agents", [agent])[0]["online"]
    tensors = [*weights.values(), *online_weights.values()]
    return rows, summary, [tensor.tolist() for tensor in tensors]


@cache
def get_uninterrupted_outcome(name):
    directory = mkdtemp(dir=".")
    train_variant(name, directory)
    return read_outcome(directory)


@pytest.mark.parametrize("name", VARIANTS)
@settings(max_examples=6)
@given(step=st.integers(1, STEPS), number=st.sampled_from([signal.SIGINT, signal.SIGTERM]))
@example(step=40, number=signal.SIGINT)  # an evaluation is due
def test_resume_after_a_signal_equals_an_uninterrupted_run(name, step, number):
    directory = mkdtemp(dir=".")
    make_collector = make_fault_injector(step, partial(signal.raise_signal, number))
    with pytest.raises((KeyboardInterrupt, lab.Terminated)):
        train_variant(name, directory, make_collector=make_collector)
    train_variant(name, directory, resume=True)
    assert read_outcome(directory) == get_uninterrupted_outcome(name)


@pytest.mark.parametrize("name", VARIANTS)
@settings(max_examples=4)
@given(checkpoint_step=st.integers(1, STEPS - 1), kill_delay=st.integers(1, 50))
def test_resume_after_a_kill_equals_an_uninterrupted_run(name, checkpoint_step, kill_delay):
    """A copy of the directory during a run is what SIGKILL would leave."""
    directory = mkdtemp(dir=".")

    class KillSimulator(lab.Callback):
        def on_iteration_end(self):
            steps = self.trainer.collector.steps
            if checkpoint_step <= steps < checkpoint_step + self.trainer.config.num_envs:
                (saver,) = (c for c in self.trainer.callbacks if hasattr(c, "save_checkpoint"))
                saver.save_checkpoint()
            if steps >= min(checkpoint_step + kill_delay, STEPS):
                shutil.copytree(directory, f"{directory}-killed")
                raise SystemExit

    with pytest.raises(SystemExit):
        train_variant(name, directory, callbacks=[KillSimulator()])
    train_variant(name, f"{directory}-killed", resume=True)
    assert read_outcome(f"{directory}-killed") == get_uninterrupted_outcome(name)


@pytest.mark.parametrize("name", ["default", "twin", "stochastic"])
@pytest.mark.parametrize("interrupted_row_count", [2, STEPS // 20])
def test_resume_after_a_signal_during_evaluation_equals_an_uninterrupted_run(
    name, interrupted_row_count
):
    class Interrupter(lab.Callback):
        pass_count = 0

        def on_evaluation_step(self):
            self.pass_count += len(self.trainer.metrics) == interrupted_row_count
            if self.pass_count == 1:
                signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        train_variant(name, "run", callbacks=[Interrupter()])
    train_variant(name, "run", resume=True)
    assert read_outcome("run") == get_uninterrupted_outcome(name)


def test_resume_after_stop_equals_an_uninterrupted_run():
    stop = threading.Event()
    train_variant("fast", "run", stop=stop, make_collector=make_fault_injector(50, stop.set))
    train_variant("fast", "run", resume=True)
    assert read_outcome("run") == get_uninterrupted_outcome("fast")


def test_resume_after_a_forced_interrupt_starts_from_the_previous_checkpoint():
    make_collector = make_fault_injector(50, Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train_variant("fast", "run", make_collector=make_collector)
    train_variant("fast", "run", resume=True)
    assert read_outcome("run") == get_uninterrupted_outcome("fast")


@pytest.mark.parametrize("first_steps", [60, STEPS])
def test_resume_with_more_steps_extends_a_finished_run(first_steps):
    train_variant("fast", "run", steps=first_steps)
    train_variant("fast", "run", resume=True)
    assert read_outcome("run") == get_uninterrupted_outcome("fast")


@pytest.mark.parametrize(
    "changes, expected_steps", [({}, 20), (dict(steps=999), 40), (dict(goal=math.inf), 300)]
)
def test_resume_continues_a_solved_run_only_for_more_steps_or_a_new_goal(changes, expected_steps):
    config = make_test_config(goal=5, steps=300, eval_every=20, eval_episodes=30)
    lab.train(config, StepCounterEnv, out="run")
    result = lab.train(replace(config, **changes), StepCounterEnv, out="run", resume=True)
    assert result.steps == expected_steps


def test_resume_continues_the_seconds():
    first = train_variant("default", "run")
    second = train_variant("default", "run", resume=True, steps=STEPS + 1)
    assert second.metrics[-1]["seconds"] > first.metrics[-1]["seconds"]


def test_resume_says_when_an_episode_cannot_be_replayed():
    def make_env():
        env = RandomObservationEnv(Box(0, 1, (1,)))
        env.observation_space.seed(None)
        return env

    lab.train(make_test_config(steps=32), make_env, out="run")
    assert (
        INEXACT_RESUME in lab.train(make_test_config(), make_env, out="run", resume=True).warnings
    )


def test_resume_after_an_environment_error_keeps_the_steps_before_it():
    with pytest.raises(KeyError):
        train_variant(
            "default", "run", make_collector=make_fault_injector(50, Mock(side_effect=KeyError))
        )
    lines = []
    train_variant("default", "run", resume=True, log=lines.append)
    assert lines[0].endswith("resumed at step 49")


def test_resume_continues_a_released_checkpoint():
    Path("run").mkdir()
    shutil.copy(MODELS / "checkpoint-format-1.pt", "run/checkpoint.pt")
    checkpoint = checkpoints.read_checkpoint("run")
    config = lab.Config(**checkpoint["config"] | dict(steps=STEPS))
    loaded = {}

    def loop(config, agent, collector):
        loaded.update(copy.deepcopy(agent.online.state_dict()))
        return lab.learn(config, agent, collector)

    result = lab.train(config, out="run", resume=True, loop=loop)
    assert INEXACT_RESUME not in result.warnings
    assert [row["step"] for row in result.metrics] == list(range(20, STEPS + 1, 20))
    torch.testing.assert_close(loaded, checkpoint["trainer"]["agent"]["agents"][0]["online"])


# Writing


def read_checkpoint_steps():
    return checkpoints.read_checkpoint("run")["trainer"]["collector"]["steps"]


@pytest.mark.parametrize("checkpoint_seconds, expected_steps", [(1e-9, 9), (300, 0)])
def test_checkpoint_is_written_every_checkpoint_seconds(checkpoint_seconds, expected_steps):
    saved_steps = []
    make_collector = make_fault_injector(10, lambda: saved_steps.append(read_checkpoint_steps()))
    config = make_test_config(steps=10, checkpoint_seconds=checkpoint_seconds)
    lab.train(config, out="run", make_collector=make_collector)
    assert saved_steps == [expected_steps]


def test_checkpoint_interval_restarts_after_each_write(monkeypatch):
    class Clock(lab.Callback):
        def on_iteration_end(self):
            saved_steps.add(read_checkpoint_steps())
            now[0] += 1

    now = [0]
    saved_steps = set()
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    lab.train(make_test_config(steps=10, checkpoint_seconds=4), out="run", callbacks=[Clock()])
    assert saved_steps == {0, 4, 8}


def test_checkpoint_is_not_written_at_zero_seconds():
    lab.train(make_test_config(checkpoint_seconds=0), out="run")
    assert "checkpoint.pt" not in read_files()


def test_checkpoint_is_not_replaced_by_a_diverged_state():
    with pytest.raises(lab.DivergenceError):
        lab.train(make_test_config(lr=1e30), out="run")
    assert read_checkpoint_steps() == 0


def test_checkpoint_survives_a_full_disk(monkeypatch):
    class FullDisk:
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

        def flush(self):
            pass

    lab.train(make_test_config(steps=30), out="run")
    write_archive = checkpoints.write_archive
    monkeypatch.setattr(
        checkpoints, "write_archive", lambda content, file: write_archive(content, FullDisk())
    )
    result = lab.train(make_test_config(), out="run", resume=True)
    assert read_checkpoint_steps() == 30
    assert "No space left on device" in result.warnings[0]


def test_encode_state_does_not_copy_an_array():
    array = np.zeros(10**7, np.uint8)
    tracemalloc.start()
    checkpoints.encode_state({"frames": array[: 10**6]})
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10**5


# Refusals


class CountingAgent(lab.Agent):
    def sync(self):
        self.sync_count = self.updates


class UnserializableAgent(lab.Agent):
    def state_dict(self):
        return super().state_dict() | {"path": Path()}


@pytest.mark.parametrize(
    "make_agent, message",
    [
        (CountingAgent, "CountingAgent needs state_dict and load_state_dict for sync_count"),
        (UnserializableAgent, "a state_dict must hold tensors, arrays or built-in types"),
    ],
)
def test_train_warns_of_state_that_it_cannot_save(make_agent, message):
    assert message in lab.train(make_test_config(), out="run", make_agent=make_agent).warnings[0]


def assert_resume_rejected(message, config, **hooks):
    expected_files = read_files()
    with pytest.raises(lab.InputError, match=message):
        lab.train(config, out="run", resume=True, **hooks)
    assert read_files() == expected_files


def test_resume_rejects_a_component_whose_state_was_not_saved():
    lab.train(make_test_config(), out="run", make_agent=CountingAgent)
    assert_resume_rejected(
        "cannot resume .* sync_count", make_test_config(), make_agent=CountingAgent
    )


@pytest.mark.parametrize(
    "changes, hooks, message",
    [
        (dict(lr=0.5), {}, "lr cannot change on resume: it was 0.0007, got 0.5"),
        (dict(steps=59), {}, "steps must be at least the 60 taken, got 59"),
        ({}, dict(make_agent=PrioritizedAgent), "got .'PrioritizedAgent'.*program that started"),
        ({}, dict(make_network=make_dropout_network), "had no make_network"),
        ({}, dict(make_env=StepCounterEnv), "env cannot change"),
        ({}, dict(make_eval_env=StepCounterEnv), "make_eval_env"),
        ({}, dict(init_from="run"), "drop init_from=run"),
    ],
)
def test_resume_rejects_what_cannot_change(changes, hooks, message):
    lab.train(make_test_config(), out="run")
    assert_resume_rejected(message, make_test_config(**changes), **hooks)


def test_resume_rejects_a_damaged_checkpoint():
    bias = lab.train(make_test_config(), out="run").network[-1].bias.detach().numpy().tobytes()
    path = Path("run/checkpoint.pt")
    path.write_bytes(path.read_bytes().replace(bias, bytes(len(bias))))
    assert_resume_rejected("checkpoint.pt is damaged", make_test_config())


def test_resume_rejects_a_missing_directory_without_creating_it():
    with pytest.raises(lab.InputError, match="there is no file .*checkpoint.pt"):
        lab.train(make_test_config(), out="run", resume=True)
    assert not Path("run").exists()
