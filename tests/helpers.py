"""Settings, environments and hooks that several test files share."""

import csv
import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import ddqn_lab as lab
from ddqn_lab.envs.factory import EnvFactory
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.spaces import ObservationEncoder, State, stack_states
from ddqn_lab.envs.sync import SyncBatch
from ddqn_lab.evaluation.episodes import Evaluator
from ddqn_lab.learning.networks import NetworkMetadata
from test_ddqn import SEED, StepCounterEnv, get_weights, make_rng

MODELS = Path(__file__).with_name("models")  # each named after the commit that saved it
SCALAR_ENCODER = ObservationEncoder(Box(-np.inf, np.inf, (1,)))


def make_test_config(**settings):
    defaults = dict(seed=SEED, steps=60, hidden=(8,), warmup=0, batch_size=4)
    defaults |= dict(row_episodes=1, eval_episodes=2)
    return lab.Config(**defaults | settings)


def make_fast_config(**settings):
    return lab.Config(**lab.PRESETS["fast"] | dict(seed=SEED) | settings)


def make_state(number):
    return State(SCALAR_ENCODER.stack_rows([SCALAR_ENCODER.encode([number])]), 0)


def make_collector(envs, **settings):
    config = make_test_config(**dict(steps=10**6) | settings)
    return lab.Collector(config, SyncBatch(list(map(EnvInstance, envs))), make_rng())


def run_collector(collector, network, iterations):
    buffer = lab.ReplayBuffer(10**6, make_rng())
    for _ in range(iterations):
        collector.collect(network, buffer)
    return buffer


def make_evaluator(make_env, **settings):
    factory = EnvFactory(make_test_config(**settings), make_env)
    return Evaluator(factory, NetworkMetadata().validate_instance)


def make_q_function(*values):
    """Return a function that gives `values` for every state."""
    return lambda inputs: np.tile(np.float32(values), (len(inputs), 1))


def train_and_get_log(*arguments, **hooks):
    lines = []
    lab.train(*arguments, log=lines.append, **hooks)
    return [line.strip() for line in lines]


def read_summary(directory="run"):
    return json.loads(Path(directory, "result.json").read_bytes(), parse_constant=pytest.fail)


def read_rows(directory="run"):
    return list(csv.DictReader(Path(directory, "metrics.csv").read_text("utf-8").splitlines()))


def read_files(directory="run"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def assert_same_weights(first, second):
    assert torch.equal(get_weights(first), get_weights(second))


def assert_rejected_before_writing(message, make_env, make_network=None, **settings):
    with pytest.raises(lab.InputError, match=message):
        lab.train(make_test_config(**settings), make_env, make_network, out="run")
    assert not os.listdir()


def make_fault_injector(step, inject_fault):
    """Return a `make_collector` that calls `inject_fault` just before training step `step`."""

    def create_collector(config, envs, rng):
        collector = lab.Collector(config, envs, rng)
        original_step = collector.step

        def step_with_fault(i, action):
            if collector.steps + 1 == step:
                inject_fault()
            return original_step(i, action)

        collector.step = step_with_fault
        return collector

    return create_collector


def make_scripted_loop(greedy_actions):
    """Return a `loop` in which a constant network prefers each action in turn, for 1,000 steps."""

    def loop(config, agent, collector):
        for action in greedy_actions:
            agent.online.bias.data[:] = 0
            agent.online.bias.data[action] = 1
            collector.steps += 1000
            yield 0.0

    return loop


def convert_to_inputs(states):
    return stack_states(states).convert_to_inputs("cpu")


class TransitionList(list):
    """A buffer that holds each state as a list of inputs."""

    def add_observations(self, batch, previous, mask):
        pass

    def add(self, transition):
        state, next_state = convert_to_inputs([transition.state, transition.next_state]).tolist()
        self.append(transition._replace(state=state, next_state=next_state))


class InstanceRecorder(list):
    """A `make_env` that is also the list of the instances that it has made."""

    def __init__(self, make_env):
        self.make_env = make_env

    def __call__(self):
        self.append(self.make_env())
        return self[-1]

    def __bool__(self):
        return True


class ContextualBanditEnv(gym.Env):
    """Shows one of two contexts, and pays 1 for its index, 10 times. Guessing returns 5."""

    OPTIMAL_RETURN = 10

    def __init__(self, observation_space, contexts, action_count=2):
        self.observation_space = observation_space
        self.action_space = Discrete(action_count)
        self.contexts = contexts

    def draw_observation(self):
        self.context_index = int(self.np_random.integers(2))
        return self.contexts[self.context_index]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw_observation(), {}

    def step(self, action):
        assert action.item() < 2, "illegal action"
        reward = int(action == self.context_index)
        self.t += 1
        return self.draw_observation(), reward, self.t == 10, False, {}


class RandomObservationEnv(StepCounterEnv):
    def __init__(self, observation_space, action_space=StepCounterEnv.action_space):
        super().__init__()
        self.observation_space = observation_space
        self.action_space = action_space
        observation_space.seed(SEED)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        _, *outcome = super().step(action)
        return self.observation_space.sample(), *outcome


class RandomLengthEnv(StepCounterEnv):
    """Draws the length of each episode from `lengths`."""

    def __init__(self, lengths):
        super().__init__()
        self.lengths = lengths

    def reset(self, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice(self.lengths)
        return result


class ActionRewardEnv(StepCounterEnv):
    """One step, which pays `rewards[action]` plus normal noise."""

    def __init__(self, rewards, noise_std=0):
        super().__init__(length=1, get_reward=self.draw_reward)
        self.action_space = Discrete(len(rewards))
        self.rewards = rewards
        self.noise_std = noise_std

    def draw_reward(self, t):
        return self.rewards[self.actions[-1]] + self.np_random.normal(0, self.noise_std)


class EpisodeCounterEnv(gym.Env):
    """Observes [index, episode, t]. Episodes cycle through `endings`: (length, is_terminal)."""

    observation_space = Box(0, np.inf, (3,))
    action_space = Discrete(2, start=5)

    def __init__(self, index, endings):
        self.index = index
        self.endings = endings

    def observe(self):
        return np.float32([self.index, self.episode, self.t])

    def reset(self, seed=None, options=None):
        self.episode = 0 if seed is not None else self.episode + 1
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        length, is_terminal = self.endings[self.episode % len(self.endings)]
        assert self.t < length, "step after the end of an episode"
        self.t += 1
        has_ended = self.t == length
        reward = float(action + self.t)
        return self.observe(), reward, has_ended and is_terminal, has_ended and not is_terminal, {}


def make_terminal_batch(actions, rewards):
    states = torch.zeros(len(actions), 1)
    discounts = torch.zeros(len(actions))
    return lab.Batch(states, torch.tensor(actions), torch.tensor(rewards), states, discounts)


def read_buffer(buffer):
    """Return all transitions, sorted, as `sample` gives them. States must have one element."""
    columns = [column.flatten().tolist() for column in buffer.sample(len(buffer))]
    return sorted(map(lab.Transition, *columns, strict=True))
