"""No sequence of interruptions and resumes loses a model or finished work."""

import os
import shutil
import signal
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ActionRewardEnv, make_test_config, read_rows, read_summary
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ddqn_lab as lab
from ddqn_lab.training.resuming import INEXACT_RESUME
from test_ddqn import SequentialDatasetEnv, StepCounterEnv, make_constant_network

ACTION_COUNT = 6
make_bandit = partial(ActionRewardEnv, list(range(ACTION_COUNT)), noise_std=3)


def make_network(*_):
    return make_constant_network(*[0] * ACTION_COUNT)


class Interrupter(lab.Callback):
    """Ends the run at `step`. For SIGKILL, the directory is put back as it then was."""

    def __init__(self, directory, step, is_kill):
        self.directory = directory
        self.step = step
        self.is_kill = is_kill

    def on_iteration_end(self):
        if self.trainer.collector.steps >= self.step:
            if self.is_kill:
                shutil.rmtree(f"{self.directory}-killed", ignore_errors=True)
                shutil.copytree(self.directory, f"{self.directory}-killed")
            signal.raise_signal(signal.SIGINT)

    def restore_directory(self):
        if os.path.exists(f"{self.directory}-killed"):
            shutil.rmtree(self.directory)
            os.rename(f"{self.directory}-killed", self.directory)


SESSIONS = st.tuples(
    st.integers(0, 60),  # added steps
    st.sampled_from(["finish", "interrupt", "kill"]),
    st.integers(0, 100),  # the step of the signal
    st.sampled_from([0, 1e-9, 300]),  # checkpoint_seconds
)


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, ACTION_COUNT - 1), min_size=5, max_size=5),
    st.lists(SESSIONS, min_size=2, max_size=4),
)
@example([0, 5, 0, 0, 0], [(40, "kill", 30, 300), (0, "interrupt", 1, 300)])
@example([0, 0, 5, 0, 0], [(0, "finish", 0, 300), (30, "finish", 0, 0), (0, "finish", 0, 300)])
def test_saved_model_never_gets_worse(actions, sessions):
    """An action's index is its true return, which paired episodes measure without error."""

    def loop(config, agent, collector):
        while collector.steps < config.steps:
            collector.steps += 1
            action = actions[collector.steps // 10 % len(actions)]
            agent.online.bias.data = torch.eye(ACTION_COUNT)[action]
            yield 0.0

    directory = mkdtemp(dir=".")
    steps = 10
    best_action = steps_taken = 0
    for index, (added_steps, ending, signal_step, seconds) in enumerate(sessions):
        steps += added_steps
        config = make_test_config(
            steps=steps, eval_every=10, checkpoint_seconds=seconds if index else 300
        )
        interrupter = Interrupter(directory, signal_step, is_kill=ending == "kill")
        callbacks = [] if ending == "finish" else [interrupter]
        lines = []
        with suppress(KeyboardInterrupt):
            arguments = dict(loop=loop, resume=index > 0, callbacks=callbacks, log=lines.append)
            lab.train(config, make_bandit, make_network, directory, **arguments)
        interrupter.restore_directory()
        action = lab.load(directory, make_bandit, make_network)[0].bias.argmax().item()
        assert action >= best_action
        if read_rows(directory):  # weights that were never evaluated have no claim
            best_action = action
        previous_steps, steps_taken = steps_taken, read_summary(directory)["steps"]
        assert steps_taken >= previous_steps or any("are repeated" in line for line in lines)


def test_extension_without_periodic_checkpoints_is_not_rolled_back(run_cli):
    config = make_test_config(steps=20, eval_every=20)
    lab.train(config, out="run")
    lab.train(replace(config, steps=60, checkpoint_seconds=0), out="run", resume=True)
    expected_rows = read_rows()
    run_cli("--resume run")
    assert read_rows() == expected_rows


def test_resume_refuses_to_end_before_the_steps_that_a_stale_checkpoint_lacks(run_cli):
    config = make_test_config(steps=20)
    lab.train(config, out="run")
    stale_checkpoint = Path("run/checkpoint.pt").read_bytes()
    lab.train(replace(config, steps=60), out="run", resume=True)
    Path("run/checkpoint.pt").write_bytes(stale_checkpoint)
    assert "steps must be at least the 60 taken, got 20" in run_cli("--resume run")


class CurriculumEnv(StepCounterEnv):
    """Pays the number of episodes since the latest seed."""

    def reset(self, seed=None, options=None):
        self.level = 0 if seed is not None else self.level + 1
        self.get_reward = lambda t: self.level
        return super().reset(seed=seed)


@pytest.mark.parametrize("first_steps", [20, 22])
def test_resume_says_when_the_replayed_rewards_differ(first_steps):
    lab.train(make_test_config(steps=first_steps), CurriculumEnv, out="run")
    result = lab.train(make_test_config(), CurriculumEnv, out="run", resume=True)
    assert INEXACT_RESUME in result.warnings


def test_each_resume_of_a_vector_environment_starts_other_episodes():
    class StateRecorder(lab.Callback):
        def on_training_start(self, trainer):
            initial_states.append(trainer.collector.observations.arrays[0])

    initial_states = []
    for index in range(3):
        config = make_test_config(steps=20 * (index + 1), num_envs=2)
        hooks = dict(make_vector_env=partial(gym.make_vec, "CartPole-v1"))
        lab.train(config, out="run", resume=index > 0, callbacks=[StateRecorder()], **hooks)
    assert len(np.unique(initial_states, axis=0)) == 3


def test_resume_with_other_row_episodes_compares_the_saved_model_directly():
    make_env = partial(SequentialDatasetEnv, [9, 0, 0])
    lab.train(make_test_config(steps=20, eval_every=20), make_env, out="run")
    config = make_test_config(steps=200, eval_every=20, row_episodes=3)
    lab.train(config, make_env, out="run", resume=True)
    assert torch.load("run/model.pt")["selection"]["row_rank"] == 3
