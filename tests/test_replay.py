from collections import Counter, deque

import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete
from helpers import (
    RandomObservationEnv,
    convert_to_inputs,
    make_collector,
    make_q_function,
    make_state,
    read_buffer,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import ddqn_lab as lab
from ddqn_lab import Transition
from ddqn_lab.envs.checks import probe_instance
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.learning import replay
from test_ddqn import make_rng

MAX_ATARI_TRANSITION_BYTES = 7521


def make_transition(number):
    return Transition(make_state(number), number, number + 0.5, make_state(number + 1), 0.25)


def make_stacked_env(layout, length, frame_shape=(16, 16)):
    env = RandomObservationEnv(Box(0, 255, frame_shape, np.uint8))
    env.length = length
    env = wrappers.FrameStackObservation(env, 4)
    if layout == "channels last":
        space = Box(0, 255, (*frame_shape, 4), np.uint8)
        return wrappers.TransformObservation(env, lambda stack: np.moveaxis(stack, 0, -1), space)
    if layout == "rgb":  # each frame becomes three channels
        space = Box(0, 255, (12, *frame_shape), np.uint8)
        channels = np.arange(3, dtype=np.uint8)[:, None, None]
        return wrappers.TransformObservation(
            env, lambda stack: np.concatenate(stack[:, None] + channels), space
        )
    if layout == "dict":
        space = Dict(frames=env.observation_space, parity=Discrete(2))
        return wrappers.TransformObservation(
            env, lambda stack: dict(frames=stack, parity=stack.sum() % 2), space
        )
    return env


def compute_zero_values(inputs):
    return torch.zeros(len(inputs), 2)


class MirroredBuffer(lab.ReplayBuffer):
    """Also keeps each transition in a plain list, and samples all of them in order."""

    def __init__(self, capacity):
        super().__init__(capacity, make_rng())
        self.plain_transitions = {}

    def add(self, transition):
        self.plain_transitions[self.position] = transition
        super().add(transition)

    def choose(self, size):
        return np.arange(size)

    def assert_matches_plain_list(self):
        columns = Transition(*zip(*self.plain_transitions.values(), strict=True))
        expected = lab.Batch(
            states=convert_to_inputs(columns.state),
            actions=torch.tensor(columns.action),
            rewards=torch.tensor(columns.reward),
            next_states=convert_to_inputs(columns.next_state),
            discounts=torch.tensor(columns.discount),
        )
        assert all(map(torch.equal, self.sample(len(self)), expected, strict=True))


@settings(max_examples=40)
@given(
    layout=st.sampled_from(["channels first", "channels last", "dict", "rgb"]),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    n_step=st.integers(1, 4),
    capacity=st.integers(1, 40),
    sample_period=st.integers(1, 30),
)
def test_replay_buffer_matches_a_plain_list(layout, lengths, n_step, capacity, sample_period):
    envs = [make_stacked_env(layout, length) for length in lengths]
    collector = make_collector(envs, n_step=n_step)
    buffer = MirroredBuffer(capacity)
    for iteration in range(60):
        collector.collect(compute_zero_values, buffer)
        if iteration % sample_period == 0 and len(buffer):
            buffer.assert_matches_plain_list()


@given(capacity=st.integers(1, 9), numbers=st.lists(st.integers(0, 9), min_size=30))
def test_replay_buffer_evicts_oldest_transition_with_recurring_states(capacity, numbers):
    buffer = lab.ReplayBuffer(capacity, make_rng())
    expected = deque(maxlen=capacity)
    for number in numbers:
        buffer.add(make_transition(number))
        expected.append(Transition(number, number, number + 0.5, number + 1, 0.25))
        assert read_buffer(buffer) == sorted(expected)


def test_replay_buffer_stores_transitions_that_share_no_frame():
    buffer = lab.ReplayBuffer(100, make_rng())
    numbers = range(0, 400, 2)  # no next state is another transition's state
    for number in numbers:
        buffer.add(make_transition(number))
        buffer.sample(1)  # writes the pending transition
    assert [transition.state for transition in read_buffer(buffer)] == list(numbers[-100:])


def fill_stacked_buffer(layout, capacity, frame_shape=(16, 16)):
    collector = make_collector([make_stacked_env(layout, 100, frame_shape)], n_step=3)
    buffer = lab.ReplayBuffer(capacity, make_rng())
    for step in range(2 * capacity):
        collector.collect(compute_zero_values, buffer)
        if step % 16 == 15:
            buffer.sample(1)
    return buffer


@pytest.mark.parametrize("layout", ["channels first", "channels last", "dict"])
def test_replay_buffer_stores_each_frame_once(layout):
    buffer = fill_stacked_buffer(layout, capacity=1000)
    max_frames_per_transition = 1.25  # with the fixed reserve, which is large for this capacity
    assert buffer.stores[0].slot_count < max_frames_per_transition * buffer.capacity


@pytest.mark.slow
def test_replay_buffer_size_per_atari_transition_is_within_limit():
    buffer = fill_stacked_buffer("channels first", capacity=4000, frame_shape=(84, 84))
    (store,) = buffer.stores
    total_bytes = store.frames[: store.slot_count].nbytes + store.indices.nbytes
    assert (total_bytes + buffer.scalars.nbytes) / len(buffer) <= MAX_ATARI_TRANSITION_BYTES


def test_replay_buffer_allocates_only_what_it_uses():
    buffer = lab.ReplayBuffer(10**12, make_rng())
    buffer.add(make_transition(7))
    assert buffer.sample(1).actions.item() == 7


def test_replay_buffer_writes_pending_transitions_without_a_sample():
    buffer = lab.ReplayBuffer(10**6, make_rng())
    for number in range(1000):
        buffer.add(make_transition(number))
    assert len(buffer.pending) < replay.MAX_PENDING_TRANSITIONS


def test_replay_buffer_samples_uniformly():
    buffer = lab.ReplayBuffer(10, make_rng())
    for number in range(25):
        buffer.add(make_transition(number))
    counts = Counter(action for _ in range(1000) for action in buffer.sample(3).actions.tolist())
    five_standard_deviations = 73
    assert counts == approx(dict.fromkeys(range(15, 25), 300), abs=five_standard_deviations)


def test_replay_buffer_keeps_float32_precision_after_an_integer_reward():
    buffer = lab.ReplayBuffer(2, make_rng())
    buffer.add(Transition(make_state(0), np.int64(0), 1, make_state(0), 0))
    buffer.add(Transition(make_state(1), 0, 1234.567, make_state(1 / 3), 0.9999))
    expected = Transition(state=1, action=0, reward=1234.567, next_state=1 / 3, discount=0.9999)
    assert read_buffer(buffer)[1] == approx(expected, rel=1e-7)


def test_replay_buffer_returns_batches_on_its_device():
    buffer = lab.ReplayBuffer(1, make_rng(), "meta")
    buffer.add(make_transition(0))
    assert all(column.is_meta for column in buffer.sample(1))


@pytest.mark.parametrize("count_before_save", [0, 3, 13])
def test_replay_buffer_continues_from_its_state_dict(count_before_save):
    original = lab.ReplayBuffer(8, make_rng())
    for number in range(count_before_save):
        original.add(make_transition(number))
    restored = lab.ReplayBuffer(8, make_rng())
    restored.load_state_dict(original.state_dict())
    for buffer in original, restored:
        for number in range(100, 104):
            buffer.add(make_transition(number))
    assert read_buffer(restored) == read_buffer(original)


@pytest.mark.parametrize("num_envs", [1, 64])
@pytest.mark.parametrize(
    "layout, length, expected_frames", [("channels first", 10, 1.1), ("rgb", 20, 3.6)]
)
def test_estimate_matches_the_frames_stored_at_any_num_envs(
    layout, length, expected_frames, num_envs
):
    envs = [make_stacked_env(layout, length) for _ in range(num_envs)]
    collector = make_collector(envs, n_step=8)
    buffer = lab.ReplayBuffer(10**6, make_rng())
    for _ in range(100):
        collector.collect(compute_zero_values, buffer)
    buffer.write_pending()
    (store,) = buffer.stores
    frames_per_transition = (store.slot_count - len(store.free_slots)) / len(buffer)
    assert frames_per_transition == approx(expected_frames, rel=0.04)
    steps = probe_instance(EnvInstance(make_stacked_env(layout, length)), make_q_function(0, 0))
    other_bytes = store.indices[0].nbytes + replay.SCALAR_DTYPE.itemsize
    assert replay.estimate_transition_bytes(steps) == approx(256 * expected_frames + other_bytes)
