import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from helpers import RandomLengthEnv, make_collector, make_test_config, read_buffer, run_collector
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import ddqn_lab as lab
from ddqn_lab import Transition
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.sync import SyncBatch
from ddqn_lab.storage.checkpoints import decode_state, encode_state
from test_ddqn import SEED, StepCounterEnv, make_constant_network, make_rng

GREEDY = dict(epsilon_start=0, epsilon_end=0)


def prefer_step_parity(t):
    """Return Q-values under which action t % 2 is greedy. Their maximum grows with t."""
    return t + torch.cat([1 - t % 2, t % 2], dim=1)


def list_n_step_transitions(env, n_step, gamma, terminated):
    """Return the transitions that `env.actions` should give, if step t pays 3 ** t."""
    transitions = []
    for index, action in enumerate(env.actions):
        start = index % env.length
        end = start + 1
        while end < min(start + n_step, env.length) and env.actions[index + end - start] == end % 2:
            end += 1
        reward = sum(gamma ** (t - start) * 3 ** (t + 1) for t in range(start, end))
        discount = 0 if end == env.length and terminated else gamma ** (end - start)
        transitions.append(Transition(start, action, reward, end, discount))
    return transitions


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 4), st.booleans())
def test_collector_sums_rewards_until_n_steps_exploration_or_episode_end(lengths, n, terminated):
    envs = [
        StepCounterEnv(length, terminated, not terminated, lambda t: 3**t) for length in lengths
    ]
    collector = make_collector(envs, n_step=n, gamma=0.5)
    buffer = run_collector(collector, prefer_step_parity, iterations=60)  # 60 ends every episode
    expected = [item for env in envs for item in list_n_step_transitions(env, n, 0.5, terminated)]
    assert read_buffer(buffer) == sorted(expected)


def test_collector_acts_on_the_latest_state_of_each_instance():
    envs = [StepCounterEnv(3), StepCounterEnv(4)]
    run_collector(make_collector(envs, **GREEDY), prefer_step_parity, iterations=6)
    expected = [[0, 1, 0, 0, 1, 0], [0, 1, 0, 1, 0, 1]]
    assert [env.actions for env in envs] == expected


def test_collector_records_the_return_of_each_episode_per_instance():
    envs = [StepCounterEnv(3), StepCounterEnv(2, get_reward=lambda t: 10)]
    collector = make_collector(envs)
    run_collector(collector, prefer_step_parity, iterations=6)
    expected = [20, 3, 20, 3, 20]
    assert collector.returns == expected


def test_collector_pop_episodes_gives_each_episode_once():
    collector = make_collector([StepCounterEnv(1)])
    run_collector(collector, prefer_step_parity, iterations=1)
    collector.pop_episodes()
    assert collector.pop_episodes() == ([], [])


def test_collector_tracks_the_largest_reward_magnitude():
    collector = make_collector([StepCounterEnv(3, get_reward=[0, 0.1, -0.7, 0.2].__getitem__)])
    run_collector(collector, prefer_step_parity, iterations=3)
    assert collector.max_abs_reward == 0.7


def test_collector_stops_at_step_limit_within_an_iteration():
    collector = make_collector([StepCounterEnv() for _ in range(3)], steps=4)
    run_collector(collector, prefer_step_parity, iterations=2)
    assert collector.steps == collector.config.steps


def test_collector_decays_epsilon_on_the_steps_of_all_instances():
    envs = [StepCounterEnv() for _ in range(50)]
    collector = make_collector(envs, epsilon_steps=50, epsilon_end=0)
    run_collector(collector, make_constant_network(0, 1), iterations=2)
    expected_actions = [{0, 1}, {1}]
    assert [{env.actions[step] for env in envs} for step in range(2)] == expected_actions


def collect_actions(values, count, **settings):
    env = StepCounterEnv()
    env.action_space = Discrete(len(values))
    run_collector(make_collector([env], **settings), make_constant_network(*values), count)
    return env.actions


@pytest.mark.parametrize("epsilon, expected_actions", [(1, {1, 3}), (0, {3})])
def test_collector_takes_only_legal_actions(epsilon, expected_actions):
    values = -math.inf, -1e30, -math.inf, 0
    actions = collect_actions(values, 100, epsilon_start=epsilon, epsilon_end=epsilon)
    assert set(actions) == expected_actions


def select_repeated_actions(count, epsilon):
    """Return instance 0's actions, of which 0 is greedy, while instance 1 always explores."""
    collector = make_collector([StepCounterEnv(), StepCounterEnv()], max_repeat=20)
    values = -np.arange(10_000)
    actions = []
    for _ in range(count):
        actions.append(collector.select_action(0, values, epsilon))
        collector.select_action(1, values, 1)
    return actions


def test_collector_draws_durations_from_a_capped_zeta_distribution():
    actions = select_repeated_actions(20_000, epsilon=1)
    durations = np.array([len(list(group)) for _, group in itertools.groupby(actions)])
    probabilities = [np.mean(durations == n) for n in (1, 2, 3)]
    assert probabilities == approx([6 / np.pi**2 / n**2 for n in (1, 2, 3)], abs=0.03)
    assert durations.max() == 20


@pytest.mark.parametrize("max_repeat", [1, 2])
def test_collector_repeats_an_action_up_to_a_small_max_repeat(max_repeat):
    collector = make_collector([StepCounterEnv()], max_repeat=max_repeat)
    values = -np.arange(100_000)  # consecutive draws of the same action are improbable
    actions = [collector.select_action(0, values, 1) for _ in range(50)]
    assert max(len(list(group)) for _, group in itertools.groupby(actions)) == max_repeat


def test_collector_gives_max_repeat_the_probability_of_all_longer_durations():
    collector = make_collector([StepCounterEnv()], max_repeat=4)
    actions = [collector.select_action(0, -np.arange(10_000), 1) for _ in range(20_000)]
    durations = [len(list(group)) for _, group in itertools.groupby(actions)]
    expected = 1 - 6 / np.pi**2 * (1 + 1 / 4 + 1 / 9)
    assert np.mean(np.equal(durations, 4)) == approx(expected, abs=0.02)


def test_collector_does_not_repeat_a_greedy_action():
    collector = make_collector([StepCounterEnv()], max_repeat=20)
    actions = [collector.select_action(0, np.eye(2)[step % 2], 0) for step in range(100)]
    assert actions == [0, 1] * 50


def test_collector_stops_repeating_an_action_that_becomes_illegal():
    collector = make_collector([StepCounterEnv()], max_repeat=20)
    collector.queued_actions = [[0, 0, 0]]
    rows = [0, 1], [-math.inf, 1], [0, 1]
    assert [collector.select_action(0, np.array(row), 0) for row in rows] == [0, 1, 1]


def test_collector_cuts_the_return_at_an_action_that_an_override_replaced():
    class ReplacingCollector(lab.Collector):
        def step(self, i, action):
            return super().step(i, action)._replace(action=0)

    env = StepCounterEnv(4, True, False, lambda t: 3**t)
    config = make_test_config(n_step=3, gamma=0.5, **GREEDY)
    collector = ReplacingCollector(config, SyncBatch([EnvInstance(env)]), make_rng())
    buffer = run_collector(collector, prefer_step_parity, iterations=4)
    env.actions = [0] * 4
    assert read_buffer(buffer) == list_n_step_transitions(env, 3, 0.5, terminated=True)


@pytest.mark.parametrize("maximum", [0, -7.5])
def test_collector_breaks_exact_ties_uniformly(maximum):
    actions = collect_actions((maximum, -9, maximum, -math.inf), 1000, **GREEDY)
    expected_frequencies = [0.5, 0, 0.5, 0]
    assert np.bincount(actions, minlength=4) / 1000 == approx(expected_frequencies, abs=0.07)


def test_collector_breaks_ties_in_every_instance_that_has_them():
    envs = [StepCounterEnv(), StepCounterEnv()]
    values = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    run_collector(make_collector(envs, **GREEDY), lambda states: values, iterations=40)
    expected_actions = [{1}, {0, 1}]
    assert [set(env.actions) for env in envs] == expected_actions


def test_collector_explores_only_legal_actions_after_a_tie():
    actions = collect_actions((0, -math.inf, 0, -9), 100, epsilon_start=1, epsilon_end=1)
    assert set(actions) == {0, 2, 3}


def test_collector_counts_any_tied_maximum_as_greedy():
    collector = make_collector([StepCounterEnv(99)], n_step=5, gamma=0.5, **GREEDY)
    buffer = run_collector(collector, make_constant_network(0, 0), iterations=50)
    assert {transition.discount for transition in read_buffer(buffer)} == {0.5**5}


def test_collector_restart_stores_the_pending_steps_as_truncated():
    collector = make_collector([StepCounterEnv()], n_step=3, gamma=0.5, **GREEDY)
    buffer = run_collector(collector, make_constant_network(1, 0), iterations=2)
    collector.restart_episodes(buffer)
    assert read_buffer(buffer) == [
        Transition(state=0, action=0, reward=1.5, next_state=2, discount=0.25),
        Transition(state=1, action=0, reward=1, next_state=2, discount=0.5),
    ]


def test_collector_restart_begins_a_whole_new_episode():
    length = 5
    collector = make_collector([StepCounterEnv(length)])
    collector.restart_episodes(run_collector(collector, prefer_step_parity, iterations=2))
    run_collector(collector, prefer_step_parity, iterations=length)
    assert collector.returns == [length]


def make_stochastic_collector():
    return make_collector([RandomLengthEnv([3, 7]) for _ in range(8)], n_step=3, epsilon_steps=200)


def run_with_noisy_network(collector, iterations):
    """Return the transitions and returns under Q-values from torch's generator."""
    buffer = run_collector(collector, lambda states: torch.rand(len(states), 2), iterations)
    return read_buffer(buffer), collector.returns[:]


def test_collector_continues_from_its_state_dict():
    original = make_stochastic_collector()
    run_with_noisy_network(original, iterations=20)
    restored = make_stochastic_collector()
    restored.load_state_dict(
        decode_state(encode_state(original.state_dict()), restored.observations.encoder)
    )
    assert run_with_noisy_network(restored, 10) == run_with_noisy_network(original, 10)


def test_collector_state_dict_keeps_the_largest_reward():
    original = make_collector([StepCounterEnv(get_reward=lambda t: 9)])
    run_with_noisy_network(original, iterations=1)
    restored = make_collector([StepCounterEnv()])
    restored.load_state_dict(original.state_dict())
    assert restored.max_abs_reward == original.max_abs_reward


def test_collector_state_dict_keeps_the_queued_actions():
    original, restored = (make_collector([StepCounterEnv()], max_repeat=9) for _ in range(2))
    original.queued_actions = [[0, 0]]
    restored.load_state_dict(original.state_dict())
    assert [restored.select_action(0, np.array([0, 1]), 0) for _ in range(3)] == [0, 0, 1]


def collect_noisy_actions(seed):
    env = StepCounterEnv()
    run_with_noisy_network(make_collector([env], seed=seed, **GREEDY), iterations=40)
    return env.actions


def test_collector_seed_alone_determines_a_networks_noise():
    assert (
        collect_noisy_actions(SEED)
        == collect_noisy_actions(SEED)
        != collect_noisy_actions(SEED + 1)
    )


@pytest.mark.parametrize("lengths, expected", [((9, 9), True), ((9, 2), False)])
def test_collector_replay_reports_whether_every_instance_was_restored(lengths, expected):
    original = make_collector([StepCounterEnv(9), StepCounterEnv(9)])
    run_collector(original, prefer_step_parity, iterations=3)
    restored = make_collector([StepCounterEnv(length) for length in lengths])
    restored.load_state_dict(original.state_dict())
    assert restored.is_restored == expected


def get_initial_states(seed):
    states = []

    def loop(config, agent, collector):
        states.extend(map(bytes, collector.observations.arrays[0]))
        return lab.learn(config, agent, collector)

    lab.train(make_test_config(seed=seed, num_envs=3, steps=1), loop=loop)
    return states


def test_collector_initial_states_differ_between_instances_and_seeds():
    states = get_initial_states(SEED) + get_initial_states(SEED + 1)
    assert len(set(states)) == len(states)


def test_collector_sends_inputs_to_the_device():
    def compute_values(inputs):
        assert inputs.is_meta
        return torch.zeros(1, 2)

    assert len(run_collector(make_collector([StepCounterEnv()], device="meta"), compute_values, 1))
