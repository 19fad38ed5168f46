import random
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import (
    ActionRewardEnv,
    RandomLengthEnv,
    assert_rejected_before_writing,
    make_test_config,
    read_buffer,
)

import ddqn_lab as lab
from ddqn_lab.training.assembly import INSTANCES_DIFFER
from test_ddqn import SEED, SequentialDatasetEnv, StepCounterEnv, register_env

INVALID_METHODS = [
    dict(reset=lambda self: (self.observation, {})),
    dict(reset=lambda self, **_: self.observation),
    dict(reset=lambda self, **_: np.zeros(2)),
    dict(reset=lambda self, **_: (0, 1)),
    dict(step=lambda self, action: (self.observation, 0, False, {})),
    dict(step=lambda self, action: None),
]


@pytest.mark.parametrize("methods", INVALID_METHODS)
def test_check_env_explains_an_api_violation_in_a_factory(methods):
    env_class = type("InvalidEnv", (StepCounterEnv,), methods)
    assert_rejected_before_writing("must follow Gymnasium's API", env_class)


@pytest.mark.parametrize("methods", INVALID_METHODS)
def test_check_env_explains_an_api_violation_beneath_gymnasiums_wrappers(methods):
    env_id = register_env(type("InvalidEnv", (StepCounterEnv,), methods))
    assert_rejected_before_writing("must follow Gymnasium's API", None, env=env_id)


@pytest.mark.parametrize("reward", [None, np.ones(2)])
def test_check_env_rejects_a_reward_that_is_not_one_number(reward):
    make_env = partial(StepCounterEnv, get_reward=lambda t: reward)
    assert_rejected_before_writing("reward must be one number", make_env)


def test_check_env_rejects_missing_spaces():
    env_class = type("SpacelessEnv", (gym.Env,), dict(reset=lambda self, **_: (0, {})))
    assert_rejected_before_writing("must define observation_space", env_class)


def test_check_env_rejects_an_observation_outside_its_dtype():
    def make_env():
        space = Box(0, 9, (1,), np.int64)
        return gym.wrappers.TransformObservation(StepCounterEnv(), lambda t: t / 2, space)

    assert_rejected_before_writing("Box of floats", make_env)


def test_check_env_keeps_an_error_in_user_code():
    with pytest.raises(ZeroDivisionError):
        lab.train(make_test_config(), partial(StepCounterEnv, get_reward=lambda t: 1 / 0))


class SimulatorClientEnv(gym.Wrapper):
    """An instance of its own, whose state is all in `simulator`."""

    def __init__(self, simulator):
        super().__init__(simulator)

    @property
    def unwrapped(self):
        return self


@pytest.mark.parametrize("settings", [dict(num_envs=4), dict(eval_envs=2)])
@pytest.mark.parametrize("length", [5, 99])
def test_compare_instances_rejects_shared_state_and_gives_settings(settings, length):
    make_env = partial(SimulatorClientEnv, StepCounterEnv(length))
    assert_rejected_before_writing("pass `num_envs=1, eval_envs=1`", make_env, **settings)


def test_single_simulator_trains_on_uncorrupted_transitions():
    agents = []

    def make_agent(*arguments):
        agents.append(lab.Agent(*arguments))
        return agents[-1]

    make_env = partial(SimulatorClientEnv, StepCounterEnv(5))
    lab.train(make_test_config(eval_every=7, eval_envs=1), make_env, make_agent=make_agent)
    assert all(item.next_state == item.state + 1 for item in read_buffer(agents[0].buffer))


def test_single_simulator_gets_the_true_score():
    make_env = partial(SimulatorClientEnv, StepCounterEnv(5))
    assert lab.train(make_test_config(eval_episodes=30), make_env).score.return_mean == 5


class GlobalGeneratorEnv(StepCounterEnv):
    def __init__(self):
        super().__init__(get_reward=lambda t: np.random.random() + random.random())

    def reset(self, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
            random.seed(seed)
        return super().reset(seed=seed)


def make_unseeded_env():
    rng = np.random.default_rng()
    return StepCounterEnv(get_reward=lambda t: rng.random())


def make_counting_env():
    return StepCounterEnv(get_reward=partial(next, count()))


@pytest.mark.parametrize(
    "make_env",
    [
        make_unseeded_env,
        make_counting_env,
        GlobalGeneratorEnv,
        partial(RandomLengthEnv, [1, 9]),
        partial(SequentialDatasetEnv, range(100)),
    ],
)
def test_compare_instances_accepts_independent_instances_without_warning(make_env):
    config = make_test_config(num_envs=2, sync_every=1)
    assert INSTANCES_DIFFER not in lab.train(config, make_env).warnings


@pytest.mark.parametrize("num_envs", [1, 4])
def test_compare_instances_warns_if_the_factory_draws_the_task(num_envs):
    rng = np.random.default_rng(SEED)
    result = lab.train(make_test_config(num_envs=num_envs), lambda: ActionRewardEnv(rng.random(2)))
    assert "instances differ" in result.warnings[0]
