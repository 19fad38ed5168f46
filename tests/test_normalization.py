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

RAMP = np.linspace(-1, 1, 33)  # its median is 0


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


@pytest.mark.parametrize("scale, offset", [(1, 0), (1e4, 0), (1e-4, 0), (1, 294), (3, -294)])
def test_scaled_standardizes_an_input_and_compresses_it(scale, offset):
    network = fit_scaled(make_batch(scale * RAMP + offset, RAMP))
    expected = math.asinh(0.5 / (2 * RAMP.std()))
    assert normalize(network, scale * 0.5 + offset, 0) == approx([expected, 0], abs=1e-3)


@pytest.mark.parametrize("constant", [0, 294])
def test_scaled_ignores_an_input_until_it_varies(constant):
    network = fit_scaled(make_batch(0 * RAMP + constant))
    assert normalize(network, 7) == [0]
    network.train()(make_batch(RAMP + constant))
    assert normalize(network.eval(), constant + 2 * RAMP.std()) == approx([math.asinh(1)], abs=1e-3)


@pytest.mark.parametrize("outlier_index", [0, 50])
def test_outlier_barely_changes_the_statistics(outlier_index):
    batches = [make_batch(RAMP)] * 100
    expected = normalize(fit_scaled(*batches), 0.5)
    batches[outlier_index] = make_batch(replace_first(RAMP, -9999))
    assert normalize(fit_scaled(*batches), 0.5) == approx(expected, rel=0.15)


def test_scaled_keeps_rare_extreme_values_apart():
    network = fit_scaled(make_batch(RAMP / 100))
    assert normalize(network, 2)[0] - normalize(network, 1)[0] == approx(math.log(2), abs=0.01)


def test_scaled_keeps_a_rare_flag_in_range_and_its_zero_at_zero():
    batches = [make_batch(replace_first(0 * RAMP, index % 20 == 0)) for index in range(100)]
    network = fit_scaled(*batches)
    assert normalize(network, 0) == [0]
    assert normalize(network, 1) == approx([math.asinh(len(RAMP) ** 0.5 / 2)], abs=1e-3)


def test_scaled_forgets_early_batches(monkeypatch):
    monkeypatch.setattr("ddqn_lab.learning.normalization.MAX_AVERAGED_BATCHES", 3)
    late = make_batch(50 * RAMP + 9)
    network = fit_scaled(*[make_batch(RAMP)] * 40, *[late] * 40)
    assert normalize(network, 30) == approx(normalize(fit_scaled(late), 30), abs=1e-3)


def test_scaled_measures_nothing_in_evaluation_mode():
    network = fit_scaled(make_batch(RAMP))
    expected = normalize(network, 1)
    network(make_batch(2 * RAMP))
    assert normalize(network, 1) == expected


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
