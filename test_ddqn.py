"""The specification of ddqn.py, and the environment of the README's demonstration.

`make test SEED=7` uses other random cases and training runs.
"""

import copy
import csv
import math
import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter, deque
from functools import partial
from itertools import chain, cycle, repeat
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx
from torch import nn
from torch.testing import assert_close

import ddqn
from ddqn import PRESETS, Config, Transition

SEED = int(os.environ.get("SEED", 0))
INHERITED_TESTS = [HealthCheck.differing_executors]  # each subclass of AnyDQN runs its tests
settings.register_profile("ci", deadline=None, database=None, suppress_health_check=INHERITED_TESTS)
settings.load_profile("ci")

# Q(s', a) for 5 states and 3 actions. Small integers make ties frequent.
q_tables = arrays(np.float32, (5, 3), elements=st.integers(-3, 3)).map(torch.tensor)
reward_vectors = arrays(np.float32, 5, elements=st.integers(-9, 9)).map(torch.tensor)
td_errors = st.floats(0.01, 100) | st.floats(-100, -0.01) | st.just(0.0)


# Maximization bias


class CasinoEnv(gym.Env):
    """After Sutton and Barto's Example 6.7. Staying out is optimal, so the true value is 0.

    At the door, an even action ends the episode, and an odd one enters. Inside, every action is a
    bet that pays −0.1 on average. A visit lasts 10 bets on average, so its expected return is −1.
    """

    DOOR, INSIDE = range(2)
    observation_space = Discrete(2)
    action_space = Discrete(10)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.DOOR
        return self.state, {}

    def step(self, action):
        if self.state == self.DOOR:
            self.state = self.INSIDE
            reward = 0.0
            terminated = action % 2 == 0
        else:
            reward = self.np_random.normal(-0.1, 1)
            terminated = self.np_random.random() < 0.1
        return self.state, reward, terminated, False, {}


gym.register("Casino-v0", CasinoEnv, max_episode_steps=1000)


def read_demonstration_flags():
    readme = Path(__file__).with_name("README.md").read_text("utf-8")
    command = next(line for line in readme.splitlines() if "--env test_ddqn:Casino-v0" in line)
    return shlex.split(command)[2:]


@pytest.mark.parametrize("flags, low, high", [([], 1, math.inf), (["--double"], -0.5, 0.5)])
def test_command_in_readme_overestimates_unless_double(flags, low, high):
    run_main(*read_demonstration_flags(), *flags, "--seed", SEED, "--out", "run")
    assert low < read_metrics("q_predicted")[-1] < high


# The three central properties


@given(capacity=st.integers(1, 9), ids=st.lists(st.integers(0, 1000), min_size=20, unique=True))
def test_replay_buffer_evicts_oldest_transition(capacity, ids):
    buffer = ddqn.ReplayBuffer(capacity, make_rng())
    expected = deque(maxlen=capacity)
    for transition in map(make_numbered_transition, ids):
        buffer.add(transition)
        expected.append(transition)
        assert read_buffer(buffer) == sorted(expected)


@given(q=q_tables)
def test_td_target_max_equals_q_at_argmax(q):
    """max_a Q(s', a) = Q(s', argmax_a Q(s', a)), so Double DQN with θ = θ⁻ is DQN."""
    batch = SimpleNamespace(rewards=0, next_states=q, discounts=torch.ones(5))
    targets = ddqn.td_target(nn.Identity(), nn.Identity(), batch, double=True)
    expected = [max(row) for row in q.tolist()]
    assert targets.tolist() == expected


@given(error=td_errors, delta=st.sampled_from([0, 1e-8, 1e-4, 1e-2]))
def test_huber_loss_approaches_mae_as_delta_vanishes(error, delta):
    q, y = torch.tensor([error, 0], dtype=torch.float64)
    assert ddqn.compute_huber_loss(q, y, delta).item() == approx(abs(error), abs=delta)


@given(error=td_errors, delta=st.sampled_from([100, 1e9, math.inf]))
def test_huber_loss_approaches_half_mse_as_delta_grows(error, delta):
    q, y = torch.tensor([error, 0], dtype=torch.float64)
    half_mse = error**2 / 2
    assert ddqn.compute_huber_loss(q, y, delta).item() == approx(half_mse)


# The target and the loss


class AnyDQN:
    """Properties of any implementation. A subclass defines `target` and `loss`."""

    def compute_targets(self, online_q, target_q, double, rewards=0.0, done=False, gamma=1.0):
        """Return the targets of 5 transitions. Row i of a table is Q(s', ·) for transition i."""
        online = make_tabular_network(online_q)
        target = make_tabular_network(target_q)
        rewards = rewards + torch.zeros(5)
        next_states = torch.eye(5)
        dones = torch.full([5], float(done))
        return self.target(online, target, rewards, next_states, dones, gamma, double)

    def compute_loss_gradient(self, error, delta):
        q = torch.tensor([error], dtype=torch.float64, requires_grad=True)
        self.loss(q, torch.zeros_like(q), delta).sum().backward()
        return q.grad.item()

    @given(q_tables, q_tables, reward_vectors, st.floats(0, 1))
    def test_target_is_reward_plus_discounted_max(self, online_q, target_q, rewards, gamma):
        targets = self.compute_targets(online_q, target_q, False, rewards, gamma=gamma)
        expected = [rewards[i].item() + gamma * max(target_q[i].tolist()) for i in range(5)]
        assert targets.tolist() == approx(expected, abs=1e-5)

    @given(q_tables, q_tables)
    def test_double_target_evaluates_online_argmax_with_target_network(self, online_q, target_q):
        targets = self.compute_targets(online_q, target_q, double=True)
        for i in range(5):
            is_argmax = online_q[i] == online_q[i].max()  # any of several tied actions is valid
            assert targets[i] in target_q[i][is_argmax]

    @given(q_tables, q_tables, reward_vectors, st.booleans())
    def test_target_of_terminal_state_is_reward(self, online_q, target_q, rewards, double):
        targets = self.compute_targets(online_q, target_q, double, rewards, done=True)
        assert torch.equal(targets, rewards)

    @given(q_tables, st.booleans())
    def test_target_has_no_gradient(self, q, double):
        assert not self.compute_targets(q, q, double).requires_grad

    @pytest.mark.parametrize(
        "double, action_count, expected_bias",
        [(False, 2, 0.564), (False, 10, 1.539), (True, 2, 0), (True, 10, 0)],
    )
    def test_target_is_biased_by_noise_unless_double(self, double, action_count, expected_bias):
        """Figure 1 of van Hasselt, Guez and Silver (2016): true values 0, normal errors."""
        noise = np.float32(make_rng().normal(size=(1000, 2, 5, action_count)))
        targets = [self.compute_targets(*tables, double) for tables in torch.tensor(noise)]
        four_standard_errors = 0.06
        assert torch.cat(targets).mean().item() == approx(expected_bias, abs=four_standard_errors)

    @given(st.floats(0.01, 200))
    def test_loss_increases_with_error(self, delta):
        assert self.compute_loss_gradient(error=delta, delta=delta) > 0

    @given(td_errors, st.floats(0.01, 200))
    def test_loss_gradient_is_proportional_to_error_clipped_at_delta(self, error, delta):
        max_gradient = self.compute_loss_gradient(error=delta, delta=delta)
        expected = np.clip(error / delta, -1, 1)
        assert self.compute_loss_gradient(error, delta) / max_gradient == approx(expected)


class TestReference(AnyDQN):
    def target(self, online, target, rewards, next_states, dones, gamma, double):
        discounts = gamma * (1 - dones)
        batch = SimpleNamespace(rewards=rewards, next_states=next_states, discounts=discounts)
        return ddqn.td_target(online, target, batch, double)

    def loss(self, q, y, delta):
        return ddqn.compute_huber_loss(q, y, delta)

    @given(td_errors, st.sampled_from([0, 1e-8, 1e-4, 1e-2]))
    def test_loss_gradient_is_sign_of_error_for_small_delta(self, error, delta):
        assert self.compute_loss_gradient(error, delta) == approx(np.sign(error))

    @given(td_errors, st.floats(0.001, 200) | st.sampled_from([0.999, 1, 1.001]))
    def test_loss_is_textbook_huber_divided_by_min_of_delta_and_one(self, error, delta):
        textbook = error**2 / 2 if abs(error) <= delta else delta * (abs(error) - delta / 2)
        expected = textbook / min(delta, 1)
        q = torch.tensor([error, error], dtype=torch.float64)
        assert self.loss(q, torch.zeros_like(q), delta).tolist() == approx([expected, expected])

    @pytest.mark.parametrize("double", [False, True])
    @pytest.mark.parametrize(
        "next_q, discount, expected", [([-math.inf, -2], 1, -1), ([-math.inf, -math.inf], 0, 1)]
    )
    def test_target_ignores_actions_masked_with_minus_inf(self, double, next_q, discount, expected):
        next_states = torch.tensor([next_q])
        discounts = torch.tensor([discount])
        batch = SimpleNamespace(rewards=1.0, next_states=next_states, discounts=discounts)
        assert ddqn.td_target(nn.Identity(), nn.Identity(), batch, double).item() == expected


# Fixtures, helpers and test environments


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(SEED)
    torch.set_num_threads(1)


def make_rng():
    return np.random.default_rng(SEED)


def get_weights(network):
    return nn.utils.parameters_to_vector(network.parameters()).detach()


def make_tabular_network(q_table):
    """Return a network whose output for one-hot state i is row i of `q_table`."""
    network = nn.Linear(*q_table.shape, bias=False)
    network.weight.data = q_table.T
    return network


def make_constant_network(*values):
    """Return a network with the same action values in every state. They are its trainable bias."""
    network = nn.Linear(1, len(values))
    network.weight.data.zero_()
    network.weight.requires_grad_(False)
    network.bias.data = torch.tensor(values, dtype=torch.float32)
    return network


def make_numbered_transition(number):
    """Return a transition whose fields all differ, and are all derived from `number`."""
    return Transition(number, number + 1, number + 2.5, number + 3, number + 4.5)


def sample_batch(agent, transitions):
    """Return a batch from the agent's own buffer, so that it has any field that an edit adds."""
    agent.buffer = ddqn.ReplayBuffer(len(transitions), make_rng())
    for transition in transitions:
        agent.buffer.add(transition)
    return agent.buffer.sample(len(transitions))


def update_on_terminal_rewards(agent, *rewards):
    transitions = [Transition([0], 0, reward, [0], discount=0) for reward in rewards]
    return agent.update(sample_batch(agent, transitions))


def convert_to_scalars(transition):
    """States must have one element."""
    return Transition(*(np.asarray(value).item() for value in transition))


def read_buffer(buffer):
    return sorted(map(convert_to_scalars, buffer.transitions))


class StepCounterEnv(gym.Env):
    """Observes the episode's step count, in one array that it overwrites. Records its actions.

    Step number `length` returns `terminated` and `truncated`. Step t pays `get_reward(t)`.
    """

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, length=5, terminated=True, truncated=False, get_reward=lambda t: 1.0):
        self.length = length
        self.final_flags = terminated, truncated
        self.get_reward = get_reward
        self.observation = np.zeros(1, np.float32)
        self.actions = []

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.observation[0] = 0
        return self.observation, {}

    def step(self, action):
        assert self.t < self.length
        assert self.action_space.contains(action)
        self.actions.append(action)
        self.t += 1
        self.observation[0] = self.t
        terminated, truncated = self.final_flags if self.t == self.length else (False, False)
        return self.observation, self.get_reward(self.t), terminated, truncated, {}


class ChainEnv(gym.Env):
    """Three states. The distant exit pays more than the near one, and state 2 has a self-loop."""

    observation_space = Discrete(3)
    action_space = Discrete(2, start=5)
    # (next state, or None if terminal; reward), indexed by state and action
    DYNAMICS = [[(None, 0.3), (1, -0.1)], [(0, 0.0), (2, 0.0)], [(2, -0.2), (None, 1.0)]]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return self.state, {}

    def step(self, action):
        self.state, reward = self.DYNAMICS[self.state][action - self.action_space.start]
        terminated = self.state is None
        return self.state or 0, reward, terminated, False, {}

    @classmethod
    def run_value_iteration(cls, gamma, get_state_value=np.max):
        q = np.zeros((3, 2))
        for _ in range(100):
            for state, action in np.ndindex(q.shape):
                next_state, reward = cls.DYNAMICS[state][action]
                next_value = 0 if next_state is None else get_state_value(q[next_state])
                q[state, action] = reward + gamma * next_value
        return q


class SequentialDatasetEnv(StepCounterEnv):
    """One-step episodes that pay `rewards` in order. A seed rewinds to the first."""

    def __init__(self, rewards):
        super().__init__(length=1, get_reward=lambda t: rewards[self.index % len(rewards)])
        self.index = -1

    def reset(self, seed=None, options=None):
        self.index = self.index + 1 if seed is None else 0
        return super().reset(seed=seed)


def make_scripted_reward_factory(rewards):
    """Return a factory of one-step environments that all take their rewards from one iterator."""
    return partial(StepCounterEnv, length=1, get_reward=lambda t: next(rewards))


def register_env(make_env, reward_threshold=None, max_episode_steps=50):
    spec = gym.envs.registration.EnvSpec("Test-v0", make_env, reward_threshold)
    spec.max_episode_steps = max_episode_steps
    gym.registry[spec.id] = spec
    return spec.id


def run_collector(envs, network, iterations, **settings):
    collector = ddqn.Collector(Config(steps=10**6, **settings), envs, make_rng())
    buffer = ddqn.ReplayBuffer(10**6, make_rng())
    for _ in range(iterations):
        collector.collect(network, buffer)
    return buffer


def run_training(make_env, reward_threshold=None, output_directory="run", **settings):
    env_id = register_env(make_env, reward_threshold)
    defaults = dict(env=env_id, seed=SEED, steps=30, hidden=(), warmup=0, batch_size=4)
    return ddqn.train(Config(**defaults | settings), output_directory)


def run_main(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["ddqn.py", *map(str, arguments)])
        ddqn.main()


def read_metrics(column, output_directory="run"):
    with open(Path(output_directory, "metrics.csv"), encoding="utf-8") as file:
        return [float(row[column]) for row in csv.DictReader(file)]


# The defaults


def test_config_has_the_textbook_defaults():
    expected = dict(
        double=False, gamma=0.99, lr=0.0007, hidden=(512, 128), batch_size=64, buffer_size=50_000,
        warmup=320, epsilon_start=1, epsilon_end=0.3, epsilon_steps=20_000, sync_every=15, polyak=0,
        huber_delta=math.inf, max_grad_norm=math.inf, num_envs=1, collect_steps=1, gradient_steps=1,
    )  # fmt: skip
    assert {name: getattr(Config(), name) for name in expected} == expected


def test_agent_optimizer_is_rmsprop():
    agent = ddqn.Agent(Config(lr=0.01), make_constant_network(0), make_rng())
    update_on_terminal_rewards(agent, 5.0)
    first_step = 0.01 / math.sqrt(1 - 0.99)  # lr · g / sqrt((1 − α) · g²)
    assert agent.online.bias.item() == approx(first_step, rel=1e-5)


# The loop


class RecordingAgent(ddqn.Agent):
    def update(self, batch):
        self.events.append("U")
        assert len(batch.states) == (self.config.batch_size or self.config.num_envs)
        return super().update(batch)

    def sync(self):
        self.events.append("S")


class RecordingCollector:
    """Stores one transition per instance, so that the loop's tests do not depend on `Collector`."""

    def __init__(self, config):
        self.config = config
        self.steps = 0

    def collect(self, network, buffer):
        self.events.append("C")
        self.network = network
        for _ in range(self.config.num_envs):
            buffer.add(Transition([0], 0, 1.0, [0], 0.5))
            self.steps += 1


def run_recorded_loop(**settings):
    """Return the agent, the collector and the yielded losses."""
    config = Config(**settings)
    agent = RecordingAgent(config, make_constant_network(0, 1), make_rng())
    collector = RecordingCollector(config)
    agent.events = collector.events = []
    losses = list(ddqn.learn(config, agent, collector))
    return agent, collector, losses


@pytest.mark.parametrize(
    "settings, expected_order",
    [
        (dict(steps=349), "C" * 319 + ("CU" * 15 + "S") * 2),
        (dict(steps=65, warmup=0), "C" * 63 + "CUCU"),
        (dict(PRESETS["online"], steps=3), "CUS" * 3),
        (dict(PRESETS["parallel"], steps=20), "CUS" * 3),
        (dict(PRESETS["replay"], steps=324), "C" * 316 + ("CCCC" + "US" * 4) * 2),
        (dict(PRESETS["polyak"], steps=322), "C" * 319 + "CUS" * 3),
        (dict(PRESETS["fitted"], steps=1000), "C" * 1000 + ("U" * 100 + "S") * 10),
        (dict(steps=640, collect_steps=320, sync_every=2), ("C" * 320 + "U") * 2 + "S"),
    ],
    ids=lambda value: "order" if isinstance(value, str) else None,
)
def test_learn_orders_collect_update_and_sync(settings, expected_order):
    agent, _, _ = run_recorded_loop(**settings)
    assert "".join(agent.events) == expected_order


def test_learn_acts_with_online_network():
    agent, collector, _ = run_recorded_loop(steps=1)
    assert collector.network is agent.online


def test_learn_stops_at_step_limit_within_an_iteration():
    config = Config(steps=20, num_envs=8)
    agent, collector = ddqn.initialize_training(config)
    list(ddqn.learn(config, agent, collector))
    assert collector.steps == config.steps


def test_learn_yields_nan_until_first_update():
    _, _, losses = run_recorded_loop(steps=3, warmup=2, batch_size=1)
    expected_is_nan = [True, False, False]
    assert np.isnan(losses).tolist() == expected_is_nan


@pytest.mark.parametrize("buffer_size, expected_length", [(None, 8), (12, 12), (99, 24)])
def test_agent_buffer_holds_buffer_size_or_num_envs_transitions(buffer_size, expected_length):
    agent, _, _ = run_recorded_loop(**dict(PRESETS["parallel"], steps=24, buffer_size=buffer_size))
    assert len(agent.buffer) == expected_length


@pytest.mark.parametrize("variant", [*PRESETS, "double"])
def test_train_converges_to_value_iteration(variant):
    steps = 16_000 if variant == "parallel" else 2000
    settings = dict(steps=steps, eval_every=steps, gamma=0.8, epsilon_end=1, hidden=(32,))
    settings |= dict(warmup=320, batch_size=64) | PRESETS.get(variant, dict(double=True))
    network = run_training(ChainEnv, **settings)
    expected = ChainEnv.run_value_iteration(gamma=0.8)
    assert ddqn.q_values(network, np.eye(3)) == approx(expected, abs=0.04)


# Update and sync


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("delta, max_norm", [(math.inf, math.inf), (0.5, math.inf), (1, 0.1)])
def test_update_matches_plain_pytorch(double, delta, max_norm):
    # The first layer has no bias: BatchNorm cancels it, and RMSprop amplifies its rounding errors.
    online = nn.Sequential(nn.Linear(3, 8, False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    target = copy.deepcopy(online).eval()
    config = Config(double=double, lr=0.005, huber_delta=delta, max_grad_norm=max_norm)
    agent = ddqn.Agent(config, copy.deepcopy(online), make_rng())
    optimizer = agent.make_optimizer(online)
    rng = make_rng()
    for _ in range(5):
        transitions = [
            Transition(rng.normal(size=3), index % 2, 5 * rng.normal(), rng.normal(size=3), 0.9)
            for index in range(16)
        ]
        batch = sample_batch(agent, transitions)
        selector = online.eval() if double else target
        next_actions = selector(batch.next_states).argmax(dim=1)
        y = batch.rewards + 0.9 * target(batch.next_states)[range(16), next_actions].detach()
        q = online.train()(batch.states)[range(16), batch.actions]
        expected_loss = ddqn.compute_huber_loss(q, y, delta).mean()
        optimizer.zero_grad()
        expected_loss.backward()
        nn.utils.clip_grad_norm_(online.parameters(), max_norm)
        optimizer.step()
        assert agent.update(batch) == approx(expected_loss.item(), rel=1e-4)
    assert_close(get_weights(agent.online), get_weights(online), atol=1e-4, rtol=0)


def test_update_leaves_target_network_unchanged():
    initial_values = [0, 1]
    agent = ddqn.Agent(Config(), make_constant_network(*initial_values), make_rng())
    update_on_terminal_rewards(agent, 9.0)
    assert agent.target.bias.tolist() == initial_values


def test_update_rejects_non_finite_loss_before_changing_weights():
    initial_values = [0, 1]
    agent = ddqn.Agent(Config(), make_constant_network(*initial_values), make_rng())
    with pytest.raises(FloatingPointError, match="^loss must be finite, got nan"):
        update_on_terminal_rewards(agent, math.nan)
    assert agent.online.bias.tolist() == initial_values


def make_updated_agent(polyak):
    agent = ddqn.Agent(Config(polyak=polyak, lr=0.03), nn.BatchNorm1d(1), make_rng())
    update_on_terminal_rewards(agent, 9.0, 3.0)
    return agent


@given(polyak=st.floats(0, 0.999))
def test_sync_computes_polyak_average(polyak):
    agent = make_updated_agent(polyak)
    expected = polyak * get_weights(agent.target) + (1 - polyak) * get_weights(agent.online)
    agent.sync()
    assert_close(get_weights(agent.target), expected, rtol=0, atol=1e-6)


def test_sync_without_polyak_copies_exactly():
    agent = make_updated_agent(polyak=0)
    agent.target.bias.data[:] = math.inf  # 0 · inf would leave NaN
    agent.sync()
    assert torch.equal(get_weights(agent.target), get_weights(agent.online))


def test_sync_leaves_online_network_unchanged():
    agent = make_updated_agent(polyak=0.5)
    expected = get_weights(agent.online)
    agent.sync()
    assert torch.equal(get_weights(agent.online), expected)


def test_sync_copies_integer_buffers_without_averaging():
    agent = make_updated_agent(polyak=0.5)
    agent.sync()
    assert agent.target.num_batches_tracked == agent.updates


# Replay


@pytest.mark.parametrize("transition_count", [7, 25])
def test_replay_buffer_samples_uniformly(transition_count):
    buffer = ddqn.ReplayBuffer(10, make_rng())
    for number in range(transition_count):
        buffer.add(make_numbered_transition(number))
    counts = Counter(action for _ in range(2000) for action in buffer.sample(3).actions.tolist())
    expected = [6000 / len(buffer)] * len(buffer)
    five_standard_deviations = 110
    assert list(counts.values()) == approx(expected, abs=five_standard_deviations)


@pytest.mark.parametrize("integer_type", [int, np.int64])
def test_replay_buffer_takes_dtypes_from_fields_not_values(integer_type):
    """max(-1, min(1, reward)) is sometimes an int, which must not truncate the other rewards."""
    buffer = ddqn.ReplayBuffer(1, make_rng())
    buffer.add(Transition(*map(integer_type, range(5))))
    batch = buffer.sample(1)
    float_columns = batch.states, batch.rewards, batch.next_states, batch.discounts
    assert {column.dtype for column in float_columns} == {torch.float32}
    assert batch.actions.dtype == torch.int64


def test_replay_buffer_samples_whole_transitions():
    buffer = ddqn.ReplayBuffer(5, make_rng())
    for number in range(5):
        buffer.add(make_numbered_transition(number))
    batch = buffer.sample(3)
    expected = make_numbered_transition(batch.states)
    assert batch.actions.tolist() == expected.action.tolist()
    assert batch.rewards.tolist() == expected.reward.tolist()
    assert batch.next_states.tolist() == expected.next_state.tolist()
    assert batch.discounts.tolist() == expected.discount.tolist()


def test_replay_buffer_samples_without_replacement():
    buffer = ddqn.ReplayBuffer(20, make_rng())
    for number in range(20):
        buffer.add(make_numbered_transition(number))
    assert sorted(buffer.sample(20).states.tolist()) == list(range(20))


# Collection


@given(start=st.floats(0, 1), end=st.floats(0, 1), steps=st.integers(1, 200))
def test_epsilon_is_monotonic(start, end, steps):
    config = Config(epsilon_start=start, epsilon_end=end, epsilon_steps=steps)
    epsilons = [ddqn.epsilon_at(step, config) for step in range(steps + 3)]
    assert epsilons == sorted(epsilons, reverse=start > end)


@pytest.mark.parametrize(
    "step, expected", [(0, 0.9), (50, 0.2 + 0.7 * 9 / 99), (100, 0.2), (999, 0.2)]
)
def test_epsilon_decays_exponentially_from_start_to_end(step, expected):
    config = Config(epsilon_start=0.9, epsilon_end=0.2, epsilon_steps=100)
    assert ddqn.epsilon_at(step, config) == approx(expected)


def test_epsilon_without_decay_steps_is_epsilon_end():
    assert ddqn.epsilon_at(0, Config(epsilon_steps=0)) == Config.epsilon_end


def collect_non_greedy_flags(epsilon):
    """Return, for 2 instances and 3,000 steps, whether the worse of 2 actions was taken."""
    envs = [StepCounterEnv(), StepCounterEnv()]
    run_collector(envs, make_constant_network(0, 1), 3001, epsilon_steps=2, epsilon_end=epsilon)
    return np.array([env.actions[1:] for env in envs]) == 0  # ε is still 1 on the first step


@pytest.mark.parametrize("epsilon, tolerance", [(0, 0), (0.3, 0.035), (1, 0.045)])
def test_collector_acts_uniformly_with_probability_epsilon(epsilon, tolerance):
    expected_rate = epsilon / 2
    assert collect_non_greedy_flags(epsilon).mean(axis=1) == approx(expected_rate, abs=tolerance)


def test_collector_explores_independently_in_each_instance():
    expected_joint_rate = 0.15**2
    joint_rate = collect_non_greedy_flags(epsilon=0.3).all(axis=0).mean()
    assert joint_rate == approx(expected_joint_rate, abs=0.015)


@pytest.mark.parametrize(
    "terminated, truncated, final_discount", [(True, False, 0), (False, True, 0.5), (True, True, 0)]
)
def test_collector_stores_each_step_and_bootstraps_unless_terminated(
    terminated, truncated, final_discount
):
    def compute_q(t):  # action 1 is greedy from t = 1
        return torch.cat([0.5 - t, 0 * t], dim=1)

    short_env = StepCounterEnv(1, terminated, truncated)
    long_env = StepCounterEnv(2, terminated, truncated, get_reward=lambda t: 10 * t)
    settings = dict(gamma=0.5, epsilon_start=0, epsilon_end=0)
    buffer = run_collector([short_env, long_env], compute_q, iterations=4, **settings)
    short_episode = [Transition(state=0, action=0, reward=1, next_state=1, discount=final_discount)]
    long_episode = [
        Transition(state=0, action=0, reward=10, next_state=1, discount=0.5),
        Transition(state=1, action=1, reward=20, next_state=2, discount=final_discount),
    ]
    assert read_buffer(buffer) == sorted(4 * short_episode + 2 * long_episode)


def collect_initial_states():
    envs = [gym.make("CartPole-v1", max_episode_steps=1) for _ in range(3)]
    buffer = run_collector(envs, nn.Linear(4, 2), iterations=5)
    return [tuple(transition.state) for transition in buffer.transitions]


def test_collector_seed_determines_initial_states():
    assert collect_initial_states() == collect_initial_states()


def test_collector_starts_each_episode_in_a_new_state():
    states = collect_initial_states()
    assert len(set(states)) == len(states)


def test_mlp_has_one_layer_per_hidden_size_and_one_output_per_action():
    network = ddqn.build_mlp(state_size=4, action_count=2, hidden_sizes=(5, 7))
    expected_shapes = [(5, 4), (7, 5), (2, 7)]
    assert [layer.weight.shape for layer in network[1::2]] == expected_shapes


def test_mlp_applies_relu_after_hidden_layers_only():
    network = ddqn.build_mlp(state_size=4, action_count=2, hidden_sizes=(5, 7))
    first, second, head = network[1::2]
    states = torch.randn(30, 4)
    expected = head(second(first(states).relu()).relu())
    assert torch.equal(network(states), expected)


# Evaluation


@pytest.mark.parametrize("terminated, truncated", [(True, False), (False, True), (True, True)])
def test_run_episode_q_actual_discounts_only_the_rewards_received(terminated, truncated):
    def compute_q(t):
        return t + torch.tensor([0, 7])

    episode = ddqn.run_episode(compute_q, StepCounterEnv(3, terminated, truncated), gamma=0.5)
    assert episode == ddqn.Episode(total_reward=3, q_predicted=7, q_actual=1.75)


def test_run_episode_acts_greedily():
    env = StepCounterEnv(length=3)
    ddqn.run_episode(make_constant_network(0, 1), env, gamma=1)
    greedy_actions = [1, 1, 1]
    assert env.actions == greedy_actions


@pytest.mark.parametrize(
    "evaluation_rewards, test_rewards, threshold, expected_solved",
    [
        pytest.param([0], [0], 0, True, id="zero threshold"),
        pytest.param([1], [0], 0.5, False, id="only the first sample passes"),
        pytest.param([0], [1], 0.5, False, id="the first sample fails"),
        pytest.param([1], [0, 2], 0.71, False, id="2.9 standard errors"),
        pytest.param([1], [0, 2], 0.69, True, id="3.1 standard errors"),
        pytest.param([1], [0, 1, 1], 0.6, False, id="only the median passes"),
        pytest.param([1], [1], None, False, id="no threshold"),
    ],
)
def test_evaluate_policy_requires_margin_on_100_new_episodes(
    evaluation_rewards, test_rewards, threshold, expected_solved
):
    rewards = chain(evaluation_rewards * 10, cycle(test_rewards))
    env = ddqn.make_env(register_env(make_scripted_reward_factory(rewards), threshold))
    _, solved = ddqn.evaluate_policy(make_constant_network(0, 1), env, Config())
    assert solved == expected_solved


def test_evaluate_policy_reports_the_first_10_episodes_even_after_100_more():
    rewards = chain([3] * 10, repeat(2))
    env = ddqn.make_env(register_env(make_scripted_reward_factory(rewards), reward_threshold=1))
    mean, _ = ddqn.evaluate_policy(make_constant_network(0, 1), env, Config())
    assert mean.total_reward == 3


@pytest.mark.parametrize("threshold, expected_solved", [(7, True), (7.0001, False)])
def test_evaluate_policy_tolerates_only_float32_rounding(threshold, expected_solved):
    make_env = partial(StepCounterEnv, length=10, get_reward=lambda t: np.float32(0.7))
    env = ddqn.make_env(register_env(make_env, threshold))
    _, solved = ddqn.evaluate_policy(make_constant_network(0, 1), env, Config())
    assert solved == expected_solved


@pytest.mark.parametrize("reward, q", [(math.nan, 0), (0, math.inf)])
def test_evaluate_policy_rejects_non_finite_results(reward, q):
    env = ddqn.make_env(register_env(make_scripted_reward_factory(repeat(reward))))
    with pytest.raises(FloatingPointError, match="must be finite, got Episode"):
        ddqn.evaluate_policy(make_constant_network(0, q), env, Config())


# The training run


def test_train_evaluates_after_each_period_and_at_last_step():
    run_training(StepCounterEnv, steps=40, num_envs=2, collect_steps=3, eval_every=10)
    expected_steps = [12, 24, 30, 40]  # an iteration has 6 steps
    assert read_metrics("step") == expected_steps


@pytest.mark.parametrize("column", ["return", "q_actual"])
def test_train_logs_mean_not_median(column):
    rewards = [0, 0, 0, 0, 10]
    run_training(partial(SequentialDatasetEnv, rewards))
    assert read_metrics(column) == [np.mean(rewards)]


def test_train_evaluates_consecutive_episodes_of_a_dataset(capsys):
    """Seeding each episode would repeat the first, which alone reaches the threshold."""
    rewards = [10] + [0] * 99
    run_training(partial(SequentialDatasetEnv, rewards), reward_threshold=5)
    assert f"Finished after 30 steps, test return {np.mean(rewards)}:" in capsys.readouterr().out


def test_train_stops_when_solved(capsys):
    run_training(StepCounterEnv, reward_threshold=5, eval_every=10)
    expected_summary = "Solved after 10 steps, test return 5: run"
    assert capsys.readouterr().out.splitlines()[-1] == expected_summary


@pytest.mark.parametrize("goal, expected_steps", [(math.inf, [10, 20, 30]), (0, [10])])
@pytest.mark.parametrize("reward_threshold", [5, 6])
def test_train_goal_replaces_the_reward_threshold(reward_threshold, goal, expected_steps):
    run_training(StepCounterEnv, reward_threshold, eval_every=10, goal=goal)
    assert read_metrics("step") == expected_steps


@pytest.mark.parametrize("length, expected_return", [(7, 7), (math.inf, 20)])
def test_train_limits_evaluation_if_no_time_limit_is_registered(
    monkeypatch, capsys, length, expected_return
):
    monkeypatch.setattr(ddqn, "DEFAULT_TIME_LIMIT", 20)
    make_env = partial(StepCounterEnv, length, terminated=False, truncated=True)
    ddqn.train(Config(env=register_env(make_env, max_episode_steps=None), steps=30), "run")
    assert read_metrics("return") == [expected_return]
    assert "no max_episode_steps; evaluation uses 20" in capsys.readouterr().out


def test_train_reports_return_on_new_episodes_not_best_evaluation(capsys):
    training_rewards = [0]
    evaluation_rewards = [9] * 10
    test_reward = 2
    rewards = chain(training_rewards, evaluation_rewards, repeat(test_reward))
    run_training(make_scripted_reward_factory(rewards), steps=1)
    assert f"test return {test_reward}:" in capsys.readouterr().out


def script_evaluations(returns):
    """Yield the rewards of 10 training steps and then of one evaluation, for each of `returns`."""
    for evaluation_return in returns:
        yield from [1] * 10
        yield from [evaluation_return] * 10


@pytest.mark.parametrize("returns, best_step", [([1, 3, 2], 20), ([-1, -3, -2], 10), ([1] * 3, 30)])
def test_train_returns_latest_of_best_evaluated_networks(returns, best_step):
    make_env = make_scripted_reward_factory(chain(script_evaluations(returns), repeat(0)))
    network = run_training(make_env, steps=30, eval_every=10)
    expected = run_training(make_scripted_reward_factory(repeat(1)), None, "short", steps=best_step)
    assert torch.equal(get_weights(network), get_weights(expected))


def test_train_saves_the_network_that_it_returns():
    make_env = make_scripted_reward_factory(chain(script_evaluations([3, 2, 1]), repeat(0)))
    network = run_training(make_env, steps=30, eval_every=10)
    assert_close(torch.load("run/model.pt")["weights"], network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        "seed", "steps", "eval_every", "num_envs", "collect_steps", "epsilon_start", "epsilon_end",
        "epsilon_steps", "buffer_size", "gamma", "warmup", "gradient_steps", "batch_size", "hidden",
        "lr", "huber_delta", "max_grad_norm", "sync_every", "polyak",
    ],
)  # fmt: skip
@pytest.mark.parametrize("value", [math.nan, -1])
def test_config_rejects_nan_and_negative_values(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be .*, got {value}$"):
        Config(**{name: value})


def test_config_rejects_a_nan_goal():
    with pytest.raises(ValueError, match="^goal must be a number, got nan$"):
        Config(goal=math.nan)


@pytest.mark.parametrize("flags, expected_target", [([], 8), (["--double"], 2)])
def test_main_double_flag_changes_the_target(monkeypatch, flags, expected_target):
    """θ prefers action 0, which θ⁻ values at 2. θ⁻ prefers action 1, which it values at 8."""
    targets = []

    class TargetRecorder(ddqn.Agent):
        def __init__(self, config, network, rng):
            super().__init__(config, make_constant_network(100, 0), rng)
            self.target = make_constant_network(2, 8)

        def losses(self, q, y):
            targets.extend(y.tolist())
            return super().losses(q, y)

    monkeypatch.setattr(ddqn, "Agent", TargetRecorder)
    env_id = register_env(partial(StepCounterEnv, length=99, get_reward=lambda t: 0))
    run_main("--env", env_id, "--gamma", 1, "--steps", 8, "--warmup", 0, "--batch-size", 1, *flags)
    assert set(targets) == {expected_target}


def test_command_runs_from_a_copy_of_the_file():
    shutil.copy(ddqn.__file__, ".")
    command = sys.executable, "ddqn.py", "--double", "--env", "CartPole-v1", "--steps", "400"
    assert "Finished after 400 steps" in subprocess.check_output(command, text=True)
