import os
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    InstanceRecorder,
    RandomLengthEnv,
    make_evaluator,
    make_q_function,
    make_test_config,
)
from pytest import approx

import ddqn_lab as lab
from ddqn_lab.env_batches import GYMNASIUM_INSTANCES, InstanceBatch, NativeBatch
from ddqn_lab.envs import EnvFactory
from ddqn_lab.evaluation import PERIODIC_STREAM, Evaluator, compute_score
from ddqn_lab.networks import NetworkMetadata
from test_ddqn import StepCounterEnv

make_cartpole = partial(gym.make, "CartPole-v1")


def balance_by_angle(inputs):
    """Return the Q-values of a CartPole policy whose episodes have varied lengths."""
    return (inputs[:, 2:3] * torch.tensor([-1, 1])).numpy()


@pytest.mark.parametrize(
    "make_env, settings, expected_size",
    [
        (StepCounterEnv, {}, 1),
        (StepCounterEnv, dict(eval_envs=4), 4),
        (StepCounterEnv, dict(eval_envs=4, eval_episodes=3), 3),
        (make_cartpole, {}, GYMNASIUM_INSTANCES),
        (None, dict(env="MountainCar-v0"), GYMNASIUM_INSTANCES),
        (None, dict(env_kwargs=dict(sutton_barto_reward=True)), GYMNASIUM_INSTANCES),
        (None, dict(eval_envs=1), 1),
        (None, {}, NativeBatch.size),
    ],
)
def test_create_env_batch_uses_several_instances_only_if_safe(make_env, settings, expected_size):
    evaluator = make_evaluator(make_env, **dict(eval_episodes=100) | settings)
    assert evaluator.batch.size == expected_size


def test_instance_batch_seeds_each_instance_once():
    seeds = []

    class SeedRecorder(StepCounterEnv):
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    make_evaluator(SeedRecorder, eval_envs=2).run_episodes(make_q_function(0, 1), count=5)
    expected_is_seeded = [True, True, False, False, False]
    assert [seed is not None for seed in seeds] == expected_is_seeded


def draw_instance_seeds():
    make_env = InstanceRecorder(StepCounterEnv)
    make_evaluator(make_env, eval_envs=50, eval_episodes=50).batch.reset(50)
    return [env.np_random_seed for env in make_env]


def test_instance_batch_seeds_are_distinct():
    seeds = draw_instance_seeds()
    assert len(set(seeds)) == len(seeds)


def test_instance_batch_seeds_fit_a_signed_32_bit_integer():
    assert max(draw_instance_seeds()) < 2**31


def test_worker_batch_gives_the_score_of_an_instance_batch():
    config = make_test_config(eval_envs=3, eval_episodes=7, max_episode_steps=12)
    network = torch.nn.Linear(4, 2)
    expected = lab.evaluate(network, config)
    assert lab.evaluate(network, replace(config, vectorization_mode="async")) == expected


@pytest.mark.parametrize("eval_envs, expected_in_workers", [(1, False), (2, True)])
def test_async_evaluation_uses_workers_for_several_instances(eval_envs, expected_in_workers):
    def make_env():
        return StepCounterEnv(1, get_reward=lambda t: os.getpid() != main_pid)

    main_pid = os.getpid()
    config = make_test_config(vectorization_mode="async", eval_envs=eval_envs)
    with EnvFactory(config, make_env) as factory:
        evaluator = Evaluator(factory, NetworkMetadata(), PERIODIC_STREAM)
        score = compute_score(evaluator.run_episodes(make_q_function(0, 1), count=2))
    assert score.return_mean == expected_in_workers
    assert evaluator.batch.process_count == eval_envs


@pytest.mark.parametrize("max_episode_steps", [None, 35])
def test_native_batch_has_the_dynamics_of_separate_instances(max_episode_steps):
    native, separate = (
        make_evaluator(make_env, eval_episodes=25, max_episode_steps=max_episode_steps)
        for make_env in (None, make_cartpole)
    )
    assert (type(native.batch), type(separate.batch)) == (NativeBatch, InstanceBatch)
    expected = compute_score(separate.run_episodes(balance_by_angle, count=300))
    score = compute_score(native.run_episodes(balance_by_angle, count=300))
    assert score == approx(expected, rel=0.25, abs=0.01)
    assert score.return_mean == approx(expected.return_mean, abs=6 * expected.standard_error)


def test_native_batch_rejects_a_network_trained_on_other_spaces():
    network = lab.train(lab.Config(env="MountainCar-v0", steps=1, eval_episodes=1)).network
    with pytest.raises(lab.InputError, match="trained on the observation shape"):
        lab.evaluate(network, lab.Config(env="CartPole-v1"))


BATCH_CASES = [
    (None, balance_by_angle),
    (partial(RandomLengthEnv, range(1, 30)), make_q_function(0, 1)),
]


@pytest.mark.parametrize("make_env, q", BATCH_CASES)
def test_env_batch_runs_new_episodes_each_time(make_env, q):
    evaluator = make_evaluator(make_env)
    assert evaluator.run_episodes(q, count=9) != evaluator.run_episodes(q, count=9)


@pytest.mark.parametrize("make_env, q", BATCH_CASES)
@pytest.mark.parametrize("count_before_save", [0, 1, 5])
def test_env_batch_continues_from_its_state_dict(make_env, q, count_before_save):
    eval_envs = 2 if make_env else None
    original = make_evaluator(make_env, eval_envs=eval_envs)
    original.run_episodes(q, count_before_save)
    restored = make_evaluator(make_env, eval_envs=eval_envs, seed=2**40)
    restored.batch.load_state_dict(original.batch.state_dict())
    assert restored.run_episodes(q, count=9) == original.run_episodes(q, count=9)


@pytest.mark.parametrize("make_env", [None, make_cartpole])
def test_env_batch_returns_inputs_on_the_device(make_env):
    batch = make_evaluator(make_env, device="meta").batch
    inputs = [batch.reset(1), batch.step(np.array([0]), np.array([0])).inputs]
    assert all(tensor.is_meta for tensor in inputs)


def test_instance_batch_accepts_integer_flags():
    make_env = partial(StepCounterEnv, 3, terminated=0, truncated=1)
    (episode,) = make_evaluator(make_env, gamma=1).run_batch(make_q_function(0, 7), count=1)
    assert episode.q_actual == 3
