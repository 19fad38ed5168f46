import multiprocessing
import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import EpisodeCounterEnv, make_fault_injector, make_test_config

import ddqn_lab as lab

make_cartpoles = partial(gym.make_vec, "CartPole-v1")
make_counter = partial(EpisodeCounterEnv, 0, [(2, True), (1, False), (3, True)])


class BufferReusingEnv(EpisodeCounterEnv):
    buffer = np.zeros(3, np.float32)

    def observe(self):
        self.buffer[:] = super().observe()
        return self.buffer


def make_reusing_envs(num_envs):
    factories = [partial(BufferReusingEnv, 0, [(3, False)])] * num_envs
    return SyncVectorEnv(factories, autoreset_mode="SameStep")


def make_envs_without_a_mode(num_envs):
    env = make_cartpoles(num_envs)
    env.metadata = {}
    return env


def make_normalized_envs(num_envs):
    return gym.wrappers.vector.NormalizeReward(make_cartpoles(num_envs))


def make_envs_with_normalized_instances(num_envs):
    return make_cartpoles(num_envs, "sync", wrappers=[gym.wrappers.NormalizeReward])


def make_rescaled_envs(num_envs):
    return gym.wrappers.vector.RescaleObservation(gym.make_vec("MountainCar-v0", num_envs), -1, 1)


@pytest.mark.parametrize(
    "make_vector_env, settings, message",
    [
        (make_cartpoles(2), {}, "must be a function of num_envs"),
        (lambda _: gym.make("CartPole-v1"), {}, "must return a gymnasium VectorEnv"),
        (lambda _: make_cartpoles(1), dict(num_envs=2), "all num_envs=2 instances"),
        (make_cartpoles, dict(env="Acrobot-v1"), "must have the spaces of .*Acrobot-v1"),
        (make_cartpoles, dict(vectorization_mode="async"), "drop vectorization_mode=async"),
        (make_envs_without_a_mode, {}, "autoreset_mode"),
        (make_normalized_envs, {}, "running statistics of NormalizeReward"),
        (make_envs_with_normalized_instances, {}, "running statistics of NormalizeReward"),
        (make_rescaled_envs, dict(env="MountainCar-v0"), "must have the spaces of .*MountainCar"),
        (make_reusing_envs, {}, "reuses its observation"),
        (None, dict(env="Acrobot-v1", vectorization_mode="vector_entry_point"), "has no vector"),
    ],
)
def test_train_rejects_an_invalid_vector_env_before_writing(make_vector_env, settings, message):
    with pytest.raises(lab.InputError, match=message):
        lab.train(make_test_config(**settings), out="run", make_vector_env=make_vector_env)
    assert not os.listdir()


def test_vector_entry_point_needs_an_id():
    with pytest.raises(lab.InputError, match="pass make_vector_env"):
        lab.train(make_test_config(vectorization_mode="vector_entry_point"), make_counter)


def test_vector_entry_point_gets_env_kwargs_and_the_time_limit():
    settings = dict(env_kwargs=dict(sutton_barto_reward=True), max_episode_steps=2)
    config = make_test_config(vectorization_mode="vector_entry_point", **settings)
    assert lab.train(config).metrics[-1]["train_return"] == 0  # no fall, and no reward per step


def test_train_evaluates_on_the_vector_env_if_no_other_is_given():
    result = lab.train(
        make_test_config(num_envs=2),
        make_vector_env=lambda count: make_cartpoles(count, max_episode_steps=3),
    )
    assert result.score.return_mean == 3


def record_episodes(env):
    records = []
    for seed in 1, None, None, None, 2, None:
        records.append(env.reset(seed=seed)[0].tolist())
        terminated = truncated = False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = env.step(6)
            records.append((observation.tolist(), reward, terminated, truncated))
    return records


@pytest.mark.parametrize("mode", AutoresetMode)
def test_single_instance_env_runs_the_episodes_of_its_instance(mode):
    env = lab.SingleInstanceEnv(SyncVectorEnv([make_counter], autoreset_mode=mode, copy=False))
    assert record_episodes(env) == record_episodes(make_counter())


@pytest.mark.slow
def test_train_closes_an_async_vector_env_with_a_dead_worker():
    def kill_worker():
        worker = multiprocessing.active_children()[0]
        worker.kill()
        worker.join()

    with pytest.raises((EOFError, ConnectionError)):
        lab.train(
            make_test_config(num_envs=2),
            make_counter,
            make_collector=make_fault_injector(5, kill_worker),
            make_vector_env=lambda count: AsyncVectorEnv([make_counter] * count),
        )
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_ctrl_c_that_also_reaches_an_async_vector_env_leaves_a_checkpoint():
    def press_ctrl_c():
        for process in multiprocessing.active_children():
            os.kill(process.pid, signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        lab.train(
            make_test_config(collect_steps=20),
            make_counter,
            out="run",
            make_collector=make_fault_injector(5, press_ctrl_c),
            make_vector_env=lambda count: AsyncVectorEnv([make_counter] * count),
        )
    assert torch.load("run/checkpoint.pt")["trainer"]["collector"]["steps"] >= 5
