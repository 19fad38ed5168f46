import math

import pytest
import torch
from helpers import make_test_config
from pytest import approx
from torch import nn

import ddqn_lab as lab
from ddqn_lab.learning.averaging import WeightAverage
from test_ddqn import StepCounterEnv

START = 98


def make_average(network, time_constant):
    """Return an average that is `START` steps into a run."""
    average = WeightAverage(network, time_constant)
    average.update(network, START)
    return average


def make_network(weight):
    network = nn.BatchNorm1d(1)
    nn.init.constant_(network.weight, weight)
    return network


@pytest.mark.parametrize(
    "time_constant, steps, expected",
    [(4, [1], 2), (4, [1, 2], 3.5), (4, [2, 3], 5), (4, [9], 8), (0, [1], 8), (999, [2], 0.64)],
)
def test_average_moves_by_the_elapsed_fraction_of_the_time_constant(time_constant, steps, expected):
    network = make_network(0)
    average = make_average(network, time_constant)
    nn.init.constant_(network.weight, 8)
    for step in steps:
        average.update(network, START + step)
    assert average.get_weights(network)["weight"].item() == approx(expected)


def test_average_keeps_the_current_buffers():
    network = make_network(0)
    average = make_average(network, 4)
    network.running_mean.fill_(8)
    average.update(network, START + 1)
    assert average.get_weights(network)["running_mean"].item() == 8


def test_average_restarts_for_another_network():
    average = make_average(make_network(0), 4)
    twin = make_network(8)
    assert average.get_weights(twin)["weight"].item() == 8
    average.update(twin, START + 1)
    assert average.get_weights(twin)["weight"].item() == 8


def test_average_covers_every_name_of_a_shared_parameter():
    layer = make_network(0)
    network = nn.Sequential(layer, layer)
    average = make_average(network, 4)
    nn.init.constant_(layer.weight, 8)
    average.update(network, START + 1)
    weights = average.get_weights(network)
    assert weights["0.weight"].item() == weights["1.weight"].item() == 2


def test_average_continues_from_a_loaded_state():
    network = make_network(0)
    saved = make_average(network, 4)
    nn.init.constant_(network.weight, 8)
    saved.update(network, START + 1)
    loaded = make_average(network, 4)
    loaded.load_state_dict(saved.state_dict())
    loaded.update(network, START + 2)
    assert loaded.get_weights(network)["weight"].item() == 3.5


def test_train_evaluates_and_returns_the_average():
    def set_values_to_8(config, agent, collector):
        collector.steps = START
        yield math.nan
        nn.init.constant_(agent.online.bias, 8)
        for _ in range(2):
            collector.collect(agent.online, agent.buffer)
            yield math.nan

    def make_zero_network(shape, action_count):
        network = nn.Linear(shape[0], action_count)
        torch.nn.utils.vector_to_parameters(torch.zeros(100), network.parameters())
        return network

    config = make_test_config(steps=START + 2, average_steps=4)
    result = lab.train(config, StepCounterEnv, make_zero_network, loop=set_values_to_8)
    assert result.metrics[-1]["q_predicted"] == approx(3.5)
    assert result.network.bias.tolist() == approx([3.5, 3.5])


def test_average_longer_than_the_run_forgets_the_initial_weights():
    network = make_network(0)
    average = WeightAverage(network, 100_000)
    nn.init.constant_(network.weight, 8)
    for steps in range(16, 6400, 16):
        average.update(network, steps)
    assert average.get_weights(network)["weight"].item() == approx(8)
