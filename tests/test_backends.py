"""Every backend of `EnvBatch` gives the transitions and scores of a plain loop."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import TransitionList, make_test_config
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import ddqn_lab as lab
from ddqn_lab.envs.checks import read_spaces
from ddqn_lab.envs.factory import EnvFactory
from ddqn_lab.envs.native import NativeBatch
from ddqn_lab.envs.subprocess import SubprocessBatch
from ddqn_lab.envs.sync import SyncBatch
from test_ddqn import make_rng

EPISODE_COUNT = 3
MAX_LENGTH = 5
GAMMA = 0.5


class RandomWalkEnv(gym.Env):
    """Draws its position, rewards, length and kind of ending from `np_random`."""

    observation_space = Dict(position=Box(-99, 99, (2,)), time=Discrete(MAX_LENGTH + 1))
    action_space = Discrete(2, start=5)

    def observe(self):
        return dict(position=np.float32([self.episode, self.position]), time=self.time)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.episode = 0 if seed is not None else self.episode + 1
        self.position = self.np_random.integers(9)
        self.length = self.np_random.integers(1, MAX_LENGTH + 1)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.time < self.length, "step after the end of an episode"
        self.time += 1
        self.position += action - self.np_random.integers(5, 7)
        has_ended = self.time == self.length
        terminated = has_ended and self.np_random.random() < 0.5
        info = dict(is_success=terminated, label="text")
        return self.observe(), float(self.position), terminated, has_ended != terminated, info


def prefer_parity(inputs):
    return torch.eye(2)[inputs[:, 1].long() % 2]


def select_parity_action(observation):
    return 5 + int(observation["position"][1]) % 2


def run_plain_loop(seed, limit):
    """Return the transitions of one instance's first episodes, and each episode's outcome."""
    env = gym.wrappers.TimeLimit(RandomWalkEnv(), limit or MAX_LENGTH)
    flatten = partial(gym.spaces.flatten, env.observation_space)
    transitions = []
    outcomes = []
    for episode in range(EPISODE_COUNT):
        observation, _ = env.reset(seed=None if episode else seed)
        total_reward = 0
        terminated = truncated = False
        while not (terminated or truncated):
            state = flatten(observation).tolist()
            action = select_parity_action(observation)
            observation, reward, terminated, truncated, info = env.step(action)
            discount = 0 if terminated else GAMMA
            transitions.append((state, action - 5, reward, flatten(observation).tolist(), discount))
            total_reward += reward
        outcomes.append((total_reward, {"is_success": info["is_success"]}))
    return transitions, outcomes


def open_sync(factory, template, count):
    return SyncBatch([factory.create_instance() for _ in range(count)])


def open_subprocess(factory, template, count):
    return SubprocessBatch(factory, template, count, stream=0)


def open_native(vector_class, mode, wrap, factory, template, count):
    env = wrap(vector_class([RandomWalkEnv] * count, autoreset_mode=mode, copy=False))
    factory.callback(env.close)
    return NativeBatch(env, template)


BACKENDS = {"sync": open_sync, "subprocess": open_subprocess}
for mode in AutoresetMode:
    for name, vector_class, wrap in [
        ("SyncVectorEnv", SyncVectorEnv, lambda env: env),
        ("DictInfoToList", SyncVectorEnv, gym.wrappers.vector.DictInfoToList),
        ("AsyncVectorEnv", AsyncVectorEnv, lambda env: env),
    ]:
        BACKENDS[f"{name} {mode.value}"] = partial(open_native, vector_class, mode, wrap)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=6)
@given(seed=st.integers(0, 999), count=st.integers(1, 3), limit=st.none() | st.integers(1, 4))
def test_backend_gives_the_transitions_of_a_plain_loop(backend, seed, count, limit):
    class SeededCollector(lab.Collector):
        def reset_with_new_seeds(self):  # a vector environment adds the index to one seed
            return self.envs.reset(range(seed, seed + count))

        def store_step(self, i, buffer):
            super().store_step(i, transitions[i])
            outcomes[i] += zip(*self.pop_episodes(), strict=True)

    transitions = [TransitionList() for _ in range(count)]
    outcomes = [[] for _ in range(count)]
    greedy = dict(epsilon_start=0, epsilon_end=0)
    config = make_test_config(steps=999, gamma=GAMMA, max_episode_steps=limit, **greedy)
    with EnvFactory(config, RandomWalkEnv) as factory:
        template = factory.create_instance()
        read_spaces(template)
        collector = SeededCollector(config, BACKENDS[backend](factory, template, count), make_rng())
        for _ in range(EPISODE_COUNT * (MAX_LENGTH + 1)):
            collector.collect(prefer_parity, TransitionList())
        collector.finish_step(TransitionList())
    for index in range(count):
        expected_transitions, expected_outcomes = run_plain_loop(seed + index, limit)
        assert transitions[index][: len(expected_transitions)] == expected_transitions
        assert outcomes[index][:EPISODE_COUNT] == expected_outcomes


class ParityNetwork(torch.nn.Module):
    def forward(self, inputs):
        return prefer_parity(inputs)


@pytest.mark.parametrize("policy", [ParityNetwork(), select_parity_action])
@pytest.mark.parametrize("limit", [None, 3])
def test_every_backend_gives_the_same_score(policy, limit):
    def evaluate(make_env=RandomWalkEnv, **settings):
        config = make_test_config(eval_episodes=7, max_episode_steps=limit, **settings)
        score = lab.evaluate(policy, config, make_env)
        return score.returns, score.q_actual, score.info

    assert evaluate(eval_envs=3, vectorization_mode="async") == evaluate(eval_envs=3)
    for mode in AutoresetMode:
        env = lab.SingleInstanceEnv(SyncVectorEnv([RandomWalkEnv], autoreset_mode=mode))
        assert evaluate(lambda env=env: env) == evaluate()


@pytest.mark.parametrize(
    "settings, make_vector_env",
    [
        ({}, None),
        (dict(vectorization_mode="async"), None),
        ({}, lambda count: SyncVectorEnv([RandomWalkEnv] * count, autoreset_mode="SameStep")),
    ],
)
def test_train_averages_the_numbers_in_the_last_info(settings, make_vector_env):
    config = make_test_config(steps=900, num_envs=2, warmup=999, row_episodes=150, **settings)
    (row,) = lab.train(config, RandomWalkEnv, make_vector_env=make_vector_env).metrics
    columns = {name: value for name, value in row.items() if "/" in name}
    assert columns == approx({"info/is_success": 0.5, "train_info/is_success": 0.5}, abs=0.16)


@pytest.mark.parametrize("backend", ["sync", "subprocess"])
def test_masked_step_leaves_the_other_instances_unchanged(backend):
    with EnvFactory(make_test_config(), RandomWalkEnv) as factory:
        template = factory.create_instance()
        read_spaces(template)
        batch = BACKENDS[backend](factory, template, 3)
        batch.reset([1, 2, 3])
        mask = np.array([True, False, True])
        batch.send(np.zeros(3, int), mask)
        assert batch.receive().has_stepped.tolist() == mask.tolist()
        assert [batch[index].get_wrapper_attr("time") for index in range(3)] == [1, 0, 1]
