import math
from dataclasses import replace
from functools import partial

import gymnasium as gym
import heat_pump
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import ActionRewardEnv, ContextualBanditEnv, make_fast_config
from pytest import approx
from torch import nn

import ddqn_lab as lab
from ddqn_lab.learning.normalization import INPUT_LIMIT, compute_offsets
from ddqn_lab.storage.migrations import get_identity_statistics

RAMP = np.linspace(-1, 1, 101)  # its median is 0, and its largest magnitude 1


def make_batch(*columns):
    return torch.tensor(np.column_stack(columns), dtype=torch.float32)


def fit_scaled(*batches):
    """Return a `Scaled` without layers, in evaluation mode, that has measured `batches`."""
    network = lab.Scaled(batches[0].shape[1:])
    for batch in batches:
        network(batch)
    return network.eval()


def normalize(network, *values):
    return network(torch.tensor([values], dtype=torch.float32))[0].tolist()


def replace_first(values, *outliers):
    return np.concatenate([outliers, values[len(outliers) :]])


# Inputs


@pytest.mark.parametrize(
    "column, value, expected",
    [
        pytest.param(1e4 * RAMP, 5e3, 0.5, id="large"),
        pytest.param(1e-4 * RAMP, 5e-5, 0.5, id="small"),
        pytest.param(RAMP - 1, -1, -0.5, id="negative"),
        pytest.param(294 + RAMP, 294.5, 0.5, id="offset"),
        pytest.param(-294 + RAMP, -294.5, -0.5, id="negative offset"),
        pytest.param(replace_first(0 * RAMP, 4), 2, 0.5, id="sparse"),
        pytest.param(0 * RAMP, 7, 0, id="only 0"),
        pytest.param(0 * RAMP + 294, 7, 0, id="constant"),
        pytest.param(replace_first(0 * RAMP + 294, 0), 147, 0.5, id="rarely 0"),
        pytest.param(RAMP, -9999, -INPUT_LIMIT, id="clamped below"),
        pytest.param(RAMP, 9999, INPUT_LIMIT, id="clamped above"),
        pytest.param(replace_first(RAMP, -9999, -9999, -9999), 0.5, 0.5, id="outliers"),
        pytest.param(replace_first(294 + RAMP, 0, -9999), 294.5, 0.5, id="outliers and offset"),
    ],
)
def test_scaled_normalizes_an_input(column, value, expected):
    network = fit_scaled(make_batch(column, RAMP))
    assert normalize(network, value, 1) == approx([expected, 1], abs=1e-4)


@pytest.mark.parametrize(
    "first, later, expected_largest",
    [
        pytest.param(RAMP, 1e4 * RAMP, 1e4, id="grows"),
        pytest.param(RAMP, RAMP / 9, 1, id="shrinks"),
        pytest.param(0 * RAMP, RAMP, 1, id="0 at first"),
        pytest.param(RAMP, replace_first(RAMP, 7.5), 7.5, id="under 10 upper quartiles"),
        pytest.param(RAMP, replace_first(RAMP, 7.7), 1, id="over 10 upper quartiles"),
        pytest.param(RAMP / 4, replace_first(RAMP / 4, 3), 0.25, id="small quartile"),
        pytest.param(RAMP, replace_first(0 * RAMP, 10), 10, id="sparse"),
        pytest.param(RAMP, replace_first(0 * RAMP, 1, 11), 1, id="sparse with an outlier"),
        pytest.param(RAMP, replace_first(RAMP / 9, 99), 1, id="shrinks, with an outlier"),
        pytest.param(RAMP, RAMP + 99, 100, id="the offset is fixed"),
    ],
)
def test_scaled_tracks_the_largest_inlier(first, later, expected_largest):
    network = fit_scaled(make_batch(first, RAMP), make_batch(later, RAMP))
    assert normalize(network, expected_largest, 1) == approx([1, 1])


@pytest.mark.parametrize(
    "columns, expected",
    [
        pytest.param([7.1 + RAMP], [7.1], id="over 3 widths from 0"),
        pytest.param([7 + RAMP], [0], id="3 widths from 0"),
        pytest.param([10 + RAMP, 1.5 + RAMP, 1 + RAMP], [10, 1.5, 0], id="beside an offset"),
        pytest.param([10 + 0 * RAMP, 2 + RAMP], [10, 0], id="beside a constant"),
    ],
)
def test_compute_offsets_centers_only_where_an_input_is_far_from_zero(columns, expected):
    assert compute_offsets(make_batch(*columns)).tolist() == approx(expected)


def test_scaled_measures_nothing_in_evaluation_mode():
    network = fit_scaled(make_batch(RAMP))
    network(make_batch(2 * RAMP))
    assert normalize(network, 1) == [1]


def test_identity_statistics_cover_no_buffer_of_an_inner_layer():
    assert (
        get_identity_statistics(lab.Scaled((2,), nn.BatchNorm1d(2))).keys()
        == lab.Scaled((2,)).state_dict().keys()
    )


@pytest.mark.parametrize("wrap", [lambda network: network, nn.Sequential])
def test_identity_statistics_leave_any_input_unchanged(wrap):
    network = wrap(lab.Scaled((2,))).eval()
    network.load_state_dict(get_identity_statistics(network))
    assert normalize(network, -9999, 3) == [-9999, 3]


# Values


@pytest.mark.parametrize(
    "batches, expected_unit",
    [
        pytest.param([[0, 0]], 1, id="no reward yet"),
        pytest.param([[0, 0], [0, 0.001]], 0.001, id="a late first reward"),
        pytest.param([[0, 2, 4, 6, 8, 10]], 4, id="the lower quartile of nonzero rewards"),
        pytest.param([[-2, -4, -6, -8, -10]], 4, id="negative rewards"),
        pytest.param([[2], [50]], 2, id="only the first batch"),
        pytest.param([[1], [-5000], [1]], 50, id="a hundredth of the largest"),
    ],
)
def test_scaled_values_multiplies_outputs_by_the_measured_unit(batches, expected_unit):
    network = lab.ScaledValues()
    for rewards in batches:
        network.measure_rewards(torch.tensor(rewards, dtype=torch.float32))
    assert normalize(network, 3) == approx([3 * expected_unit])


# Learning


def make_scaled_cartpole(input_scale, reward_scale):
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: reward_scale * r)
    space = Box(-np.inf, np.inf, (4,))
    return gym.wrappers.TransformObservation(env, lambda x: x * np.float32(input_scale), space)


@pytest.mark.parametrize("twin, reward_scale", [(False, 2**-10), (True, 2**13)])
@pytest.mark.slow
def test_training_is_invariant_to_the_scale_of_inputs_and_rewards(twin, reward_scale):
    """The scales are powers of two, so that not even rounding differs."""
    config = make_fast_config(steps=2000, eval_episodes=5, twin=twin)
    input_scale = [2**-10, 2**13, 1, 2**5]
    plain = lab.train(config, partial(make_scaled_cartpole, 1, 1)).network
    make_env = partial(make_scaled_cartpole, input_scale, reward_scale)
    lab.train(config, make_env, out="run")
    scaled, _ = lab.load("run", make_env)
    states = torch.randn(9, 4)
    assert torch.equal(scaled(states * torch.tensor(input_scale)), reward_scale * plain(states))


class DistractorBanditEnv(ContextualBanditEnv):
    """Adds an irrelevant input. `scales` is that of the context, that input, and the reward."""

    def __init__(self, scales):
        super().__init__(Box(0, np.inf, (2,)), contexts=[0, 1])
        self.scales = scales

    def draw_observation(self):
        return np.float32([super().draw_observation(), self.np_random.random()]) * self.scales[:2]

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.scales[2] * reward, *rest


@pytest.mark.parametrize(
    "early_scales, late_scales",
    [
        ((1, 1e4, 1), (1, 1e4, 1)),
        ((1, 0, 1), (1, 1e4, 1)),
        ((0, 1, 1), (1e-3, 1, 1)),
        ((1, 1e-3, 1), (1, 1e4, 1)),
        ((1, 1, 0), (1, 1, 1e-3)),
        ((1, 1, 0), (1, 1, 1e4)),
        ((1, 1, 1e-3), (1, 1, 1e4)),
    ],
)
@pytest.mark.slow
def test_training_adapts_to_scales_that_change(early_scales, late_scales):
    def loop(config, agent, collector):
        for loss in lab.learn(config, agent, collector):
            for env in collector.envs.instances:
                env.env.scales = early_scales if collector.steps < 1600 else late_scales
            yield loss

    def make_collector(config, envs, rng):
        for env in envs.instances:
            env.env.scales = early_scales
        return lab.Collector(config, envs, rng)

    config = make_fast_config(steps=20_000, goal=10 * late_scales[2])
    make_env = partial(DistractorBanditEnv, late_scales)
    assert lab.train(config, make_env, loop=loop, make_collector=make_collector).solved


@pytest.mark.slow
def test_training_with_a_custom_scaled_network_solves_large_scales():
    def make_network(shape, action_count):
        return lab.Scaled(shape, nn.Linear(*shape, 32), nn.ReLU(), nn.Linear(32, action_count))

    make_env = partial(DistractorBanditEnv, (1e-3, 1e4, 1e3))
    assert lab.train(make_fast_config(steps=20_000, goal=10_000), make_env, make_network).solved


@pytest.mark.slow
def test_training_controls_temperatures_in_kelvin():
    config = make_fast_config(env=f"{heat_pump.__name__}:HeatPump-v0", steps=20_000)
    thermostat_return = -15
    assert lab.train(replace(config, eval_episodes=20)).score.return_mean > 2 * thermostat_return


@pytest.mark.slow
def test_training_values_a_rare_large_reward_at_its_mean():
    class LotteryEnv(ActionRewardEnv):
        def draw_reward(self, t):
            return 10_000 if len(self.actions) % 50 == 0 else -1

    config = make_fast_config(steps=8000, eval_every=8000, goal=math.inf, eval_episodes=1, lr=0.001)
    mean_reward = 10_000 / 50 - 49 / 50
    result = lab.train(config, partial(LotteryEnv, [0]))
    assert result.score.q_predicted == approx(mean_reward, rel=0.3)
