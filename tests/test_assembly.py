import math
import os
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import (
    ContextualBanditEnv,
    InstanceRecorder,
    RandomObservationEnv,
    assert_rejected_before_writing,
    assert_same_weights,
    make_fast_config,
    make_test_config,
)
from pytest import approx
from torch import nn

import ddqn_lab as lab
from ddqn_lab.learning import replay
from test_ddqn import StepCounterEnv, make_constant_network

BANDIT_SETTINGS = dict(steps=400, gamma=0, lr=0.01, hidden=(32,), batch_size=16, eval_episodes=10)


@pytest.mark.parametrize(
    "space, contexts",
    [
        (Box(0, 1, (1,), np.float32), [[0.1], [0.9]]),
        (Box(0, 255, (1, 1), np.uint8), np.uint8([[[0]], [[255]]])),
        (Discrete(2, start=5), [5, 6]),
        (Dict(a=Box(0, 1), b=Discrete(2)), [dict(a=[0], b=0), dict(a=[0], b=1)]),
    ],
)
def test_train_learns_a_policy_for_the_unwrapped_environment(space, contexts):
    make_env = partial(ContextualBanditEnv, space, contexts)
    network = lab.train(make_test_config(**BANDIT_SETTINGS), make_env).network
    optimal_actions = [0, 1]
    assert list(map(lab.policy(network, make_env()), contexts)) == optimal_actions


def test_train_never_takes_a_masked_action():
    class MaskedLinear(nn.Linear):
        def forward(self, states):
            return super().forward(states) + torch.tensor([0, 0, -math.inf])

    make_env = partial(ContextualBanditEnv, Discrete(2), [0, 1], action_count=3)
    result = lab.train(make_test_config(**BANDIT_SETTINGS), make_env, lambda *_: MaskedLinear(2, 3))
    assert result.score.return_mean == ContextualBanditEnv.OPTIMAL_RETURN


@pytest.mark.parametrize(
    "terminated, limit, expected_value", [(False, None, 2), (True, None, 1), (True, 1, 1)]
)
def test_train_bootstraps_at_a_time_limit_but_not_a_terminal_state(
    terminated, limit, expected_value
):
    config = make_test_config(steps=600, gamma=0.5, lr=0.01, max_episode_steps=limit)
    make_env = partial(StepCounterEnv, 1, terminated, truncated=not terminated)
    network = lab.train(config, make_env, lambda *_: make_constant_network(0, 0)).network
    assert network.bias.tolist() == approx([expected_value] * 2, abs=0.05)


def test_train_without_out_writes_nothing():
    lab.train(make_test_config())
    assert not os.listdir()


def test_train_without_log_prints_nothing(capsys):
    lab.train(make_test_config(), out="run")
    assert not any(capsys.readouterr())


def test_train_opens_one_instance_each_for_evaluation_and_the_final_score():
    instances = InstanceRecorder(StepCounterEnv)
    config = make_test_config(num_envs=4, eval_episodes=100)
    lab.train(config, instances)
    assert len(instances) == config.num_envs + 2


def test_train_rejects_env_kwargs_with_a_factory():
    assert_rejected_before_writing("is for an id", StepCounterEnv, env_kwargs=dict(length=3))


def test_train_rejects_one_network_for_both_twins():
    network = make_constant_network(0, 1)
    assert_rejected_before_writing("new network", StepCounterEnv, lambda *_: network, twin=True)


def train_with_large_states(monkeypatch, steps, episode_length):
    """Train with 1 MB of memory, and states of 10 kB."""
    monkeypatch.setattr(replay, "get_memory_limit", lambda device: 10**6)

    def make_env():
        env = RandomObservationEnv(Box(0, 1, (2500,)))
        env.length = episode_length
        return env

    return lab.train(make_test_config(steps=steps), make_env)


def test_memory_check_counts_only_what_the_run_will_store(monkeypatch):
    assert train_with_large_states(monkeypatch, steps=60, episode_length=50).steps == 60


@pytest.mark.parametrize("steps, episode_length", [(120, 50), (60, 1)])
def test_memory_check_rejects_a_buffer_that_would_not_fit(monkeypatch, steps, episode_length):
    with pytest.raises(lab.InputError, match="buffer_size=50000 needs .* GB of memory"):
        train_with_large_states(monkeypatch, steps, episode_length)


# make_eval_env


def train_with_held_out_env():
    make_eval_env = partial(StepCounterEnv, length=3)
    return lab.train(make_test_config(), partial(StepCounterEnv, 5), make_eval_env=make_eval_env)


def test_make_eval_env_gives_the_final_score():
    assert train_with_held_out_env().score.return_mean == 3


def test_make_eval_env_gives_the_periodic_return_but_is_not_trained_on():
    (row,) = train_with_held_out_env().metrics
    assert row.items() >= {"return": 3, "train_return": 5}.items()


def test_make_eval_env_may_differ_without_a_warning():
    assert train_with_held_out_env().warnings == []


def test_make_eval_env_must_have_the_same_spaces():
    make_eval_env = partial(RandomObservationEnv, Box(0, 1, (2,)))
    with pytest.raises(lab.InputError, match="trained on the observation shape"):
        lab.train(make_test_config(), StepCounterEnv, make_eval_env=make_eval_env)


# init_from


@pytest.mark.parametrize("twin", [False, True])
def test_init_from_starts_both_networks_from_the_saved_weights_and_statistics(twin):
    saved = lab.train(make_fast_config(steps=800, eval_episodes=2), out="first").network
    states = torch.randn(3, 4)
    values = []

    def loop(config, agent, collector):
        values.extend([agent.online(states), agent.target(states)])
        return lab.learn(config, agent, collector)

    changed_task = dict(env_kwargs=dict(sutton_barto_reward=True))
    config = make_fast_config(steps=16, eval_episodes=2, seed=99, twin=twin, **changed_task)
    lab.train(config, loop=loop, init_from="first")
    assert torch.equal(torch.stack(values), saved(states).expand(2, -1, -1))


def test_init_from_flag_drops_the_goal_of_another_environment(run_cli):
    lab.train(make_test_config(env="CartPole-v1", goal=1, max_episode_steps=9), out="first")
    run_cli("--init-from first --env CartPole-v0 --steps 1 --out second")
    _, config = lab.load("second")
    assert vars(config).items() >= dict(goal=None, max_episode_steps=None).items()


def test_init_from_flag_takes_the_saved_settings(run_cli):
    saved = lab.train(make_test_config(hidden=(5,)), out="first").network
    run_cli("--init-from first --steps 1 --out second")
    assert_same_weights(lab.load("second")[0], saved)


@pytest.mark.parametrize(
    "settings, message",
    [(dict(hidden=(9,)), "do not fit"), (dict(env="MountainCar-v0"), "trained on the observation")],
)
def test_init_from_rejects_another_network_or_space(settings, message):
    lab.train(make_test_config(), out="first")
    with pytest.raises(lab.InputError, match=message):
        lab.train(make_test_config(**settings), init_from="first")
