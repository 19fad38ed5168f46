import re
from functools import partial

import numpy as np
import pytest
import torch
from helpers import make_test_config
from torch import nn

import ddqn_lab as lab
from ddqn_lab.training.diagnostics import diagnose_values
from test_ddqn import StepCounterEnv, make_constant_network


@pytest.mark.parametrize(
    "settings, make_env, pattern",
    [
        (dict(warmup=100), StepCounterEnv, "no update in 60 steps: .* warmup=100"),
        (dict(sync_every=58), StepCounterEnv, "sync_every=58 exceeds 57 updates"),
        (dict(num_envs=3), partial(StepCounterEnv, 21), "no training episode ended: .*num_envs=3"),
        ({}, partial(StepCounterEnv, get_reward=lambda t: 0), "every training reward was 0"),
    ],
)
def test_train_says_why_it_could_not_learn(settings, make_env, pattern):
    (warning,) = lab.train(make_test_config(**settings), make_env).warnings
    assert re.search(pattern, warning)


def test_train_has_no_warning_for_an_ordinary_run():
    config = make_test_config(sync_every=57)
    assert lab.train(config, StepCounterEnv, lambda *_: ThresholdNetwork(2.5)).warnings == []


def test_train_names_truncation_as_a_cause_of_excessive_values():
    network = make_constant_network(0, 200_000)
    (warning,) = lab.train(make_test_config(), StepCounterEnv, lambda *_: network).warnings
    assert "return terminated=True there" in warning


@pytest.mark.parametrize(
    "gamma, q_predicted, expected_count", [(0.5, 39, 0), (0.5, 41, 1), (0.5, -41, 1), (1, 1e9, 0)]
)
def test_diagnose_values_allows_ten_times_the_largest_return(gamma, q_predicted, expected_count):
    warnings = diagnose_values(lab.Config(gamma=gamma), q_predicted, max_abs_reward=2)
    assert len(list(warnings)) == expected_count


class NoOpEnv(StepCounterEnv):
    """Action 0 changes nothing. Action 1 advances the observation, and pays about 1."""

    def __init__(self):
        super().__init__(length=10)

    def reset(self, seed=None, options=None):
        self.position = 0
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        _, _, *ending = super().step(action)
        self.position += action
        return np.float32([self.position]), action * self.np_random.normal(1, 0.1), *ending


class ThresholdNetwork(nn.Linear):
    """Prefers action 1 below the position `threshold`, whatever it learns."""

    def __init__(self, threshold):
        super().__init__(1, 2)
        self.threshold = threshold

    def forward(self, states):
        return 0 * super().forward(states) + torch.cat([0 * states, self.threshold - states], dim=1)


@pytest.mark.parametrize(
    "threshold, patterns",
    [
        (1.5, ["not clearly above the .* mostly random", "repeats an action .* action_mask"]),
        (8.5, []),
        (99, ["action index 1 in every state"]),
    ],
)
def test_train_names_what_a_poor_policy_does(threshold, patterns):
    config = make_test_config(steps=200, eval_episodes=10)
    warnings = lab.train(config, NoOpEnv, lambda *_: ThresholdNetwork(threshold)).warnings
    assert all(map(re.search, patterns, warnings, strict=True))
