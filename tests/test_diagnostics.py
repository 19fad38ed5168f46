import re
from functools import partial

import pytest
from helpers import make_test_config

import ddqn_lab as lab
from ddqn_lab.diagnostics import diagnose_values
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
    assert lab.train(make_test_config(sync_every=57), StepCounterEnv).warnings == []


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
