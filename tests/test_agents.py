import copy
import math
from functools import partial

import pytest
import torch
from helpers import (
    assert_same_weights,
    make_state,
    make_terminal_batch,
    make_test_config,
    read_buffer,
)
from pytest import approx
from torch import nn

import ddqn_lab as lab
from ddqn_lab import PRESETS, Config
from ddqn_lab.learning.agents import TwinAgent
from test_ddqn import SEED, ChainEnv, StepCounterEnv, get_weights, make_constant_network, make_rng


def make_dropout_network():
    return nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 2))


def make_agent(make_network=make_dropout_network, **settings):
    return lab.Agent(make_test_config(**settings), make_network, make_rng())


def make_twin_agent(**settings):
    config = make_test_config(twin=True, **settings)
    return TwinAgent(lab.Agent, config, make_dropout_network, make_rng())


def add_transitions(agent, count):
    for number in range(count):
        agent.buffer.add(lab.Transition(make_state(number), 0, 1.0, make_state(number + 1), 0.5))


@pytest.mark.parametrize(
    "settings",
    [
        dict(twin=True, steps=3000, lr=0.0004),
        # N-step returns reach Q* too, once those of an early, wrong greedy policy are evicted.
        PRESETS["fast"] | dict(num_envs=1, lr=0.0003, buffer_size=500, steps=3000),
    ],
    ids=["twin", "fast"],
)
@pytest.mark.slow
def test_agent_converges_to_value_iteration(settings):
    settings |= dict(seed=SEED, eval_every=10**6, gamma=0.8, epsilon_end=1, hidden=(32,))
    network = lab.train(Config(**settings, max_episode_steps=50), ChainEnv).network
    expected = ChainEnv.run_value_iteration(gamma=0.8)
    assert network(torch.eye(3)).detach().numpy() == approx(expected, abs=0.04)


def test_agent_without_target_lag_is_the_same_with_double():
    dqn = lab.train(make_test_config(sync_every=1, double=False))
    double_dqn = lab.train(make_test_config(sync_every=1, double=True))
    assert_same_weights(dqn.network, double_dqn.network)


def test_agent_adam_matches_plain_pytorch():
    agent = make_agent(lambda: make_constant_network(0), optimizer="adam")
    expected = make_constant_network(0)
    optimizer = torch.optim.Adam(expected.parameters(), lr=Config.lr)
    for reward in 1.0, -5.0, 2.0:
        agent.update(make_terminal_batch([0], [reward]))
        expected.bias.grad = expected.bias.detach() - reward
        optimizer.step()
    assert agent.online.bias.item() == approx(expected.bias.item())


def test_agent_keeps_the_schedule_and_clipping_of_a_custom_optimizer():
    class SgdAgent(lab.Agent):
        def make_optimizer(self, network):
            return torch.optim.SGD([dict(params=[network.bias], lr=1)])

    agent = SgdAgent(Config(max_grad_norm=0.5), lambda: make_constant_network(0), make_rng())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(agent.optimizer, gamma=0.5)
    for _ in range(2):
        agent.update(make_terminal_batch([0], [9.0]))
        scheduler.step()
    expected_bias = 0.5 + 0.25
    assert agent.online.bias.item() == approx(expected_bias)


@pytest.mark.parametrize("updates, expected", [(0, 0), (7, 0.2), (30, 1)])
def test_agent_progress_counts_complete_iterations(updates, expected):
    agent = make_agent(steps=100, num_envs=2, collect_steps=5, gradient_steps=3)
    agent.updates = updates
    assert agent.progress == approx(expected)


def test_agent_progress_is_at_most_1():
    agent = make_agent(steps=100)
    agent.updates = 150
    assert agent.progress == 1


def test_agent_measures_the_loss_in_the_value_unit():
    agent = make_agent(lambda: lab.ScaledValues(make_constant_network(3)))
    error_in_units = 3 - 1
    assert agent.update(make_terminal_batch([0], [1000.0])) == error_in_units**2 / 2


def test_agent_gives_the_target_network_the_same_value_unit():
    agent = make_agent(lambda: lab.ScaledValues(make_constant_network(0)))
    agent.update(make_terminal_batch([0], [1000.0]))
    assert agent.target.value_unit == agent.online.value_unit


def test_agent_raises_divergence_error_for_a_non_finite_loss():
    with pytest.raises(lab.DivergenceError, match="loss must be finite"):
        make_agent().update(make_terminal_batch([0], [math.nan]))


def test_agent_seed_alone_determines_weights_and_dropout():
    def run_update():
        torch.rand(1)
        agent = make_agent()
        agent.update(make_terminal_batch([0] * 8, [1.0] * 8))
        return agent.online

    assert_same_weights(run_update(), run_update())


def test_agent_buffer_is_on_the_configured_device():
    assert make_agent(device="meta").buffer.device == "meta"


@pytest.mark.parametrize("settings", [{}, {"double": True}, {"twin": True}])
def test_agent_uses_training_mode_only_for_the_gradient_step(settings):
    modes = set()

    class ModeRecorder(nn.Linear):
        def forward(self, states):
            modes.add((self.training, torch.is_grad_enabled()))
            return super().forward(states)

    lab.train(make_test_config(**settings), StepCounterEnv, lambda *_: ModeRecorder(1, 2))
    assert all(is_training == has_gradient for is_training, has_gradient in modes)


def train_ensemble():
    """Return the online network, and a further one that the agent makes."""
    networks = []

    class EnsembleAgent(lab.Agent):
        def __init__(self, config, make_network, rng):
            super().__init__(config, make_network, rng)
            networks.extend([self.online, make_network()])

    lab.train(make_test_config(steps=1), make_agent=EnsembleAgent)
    return networks


def test_agent_further_network_has_other_weights():
    online, other = train_ensemble()
    assert not torch.equal(get_weights(online), get_weights(other))


def test_agent_further_network_is_seeded():
    assert_same_weights(train_ensemble()[1], train_ensemble()[1])


def run_iterations(agent, count):
    for _ in range(count):
        add_transitions(agent, 12)
        agent.update(agent.buffer.sample(1))
        agent.sync()


@pytest.mark.parametrize("create", [make_agent, make_twin_agent])
@pytest.mark.parametrize("iteration_count", [1, 2])
def test_agent_continues_from_its_state_dict(create, iteration_count):
    original = create(polyak=0 if create is make_twin_agent else 0.5)
    run_iterations(original, iteration_count)
    restored = create(polyak=original.config.polyak)
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    for agent in original, restored:
        agent.buffer.rng.bit_generator.state = make_rng().bit_generator.state
        run_iterations(agent, 3)
    assert_same_weights(restored.online, original.online)
    assert restored.updates == original.updates


@pytest.mark.parametrize("sync_count", [0, 1, 2])
def test_twin_agent_state_dict_keeps_each_agents_role(sync_count):
    original = make_twin_agent()
    for _ in range(sync_count):
        original.sync()
    restored = make_twin_agent()
    restored.load_state_dict(original.state_dict())
    assert restored.agents[0].config == original.agents[0].config


# Double Q-learning


def test_twin_agent_networks_are_each_others_targets():
    first, second = make_twin_agent().agents
    assert (first.target, second.target) == (second.online, first.online)


def test_twin_agent_networks_start_from_different_weights():
    agent = make_twin_agent()
    assert not torch.equal(get_weights(agent.online), get_weights(agent.target))


def test_twin_agent_uses_the_double_target():
    assert all(agent.config.double for agent in make_twin_agent().agents)


def test_twin_agent_sync_swaps_the_networks():
    agent = make_twin_agent()
    expected = agent.target, agent.online
    agent.sync()
    assert (agent.online, agent.target) == expected


def test_twin_agent_update_changes_only_the_online_network():
    agent = make_twin_agent()
    expected = copy.deepcopy(agent.target)
    agent.update(make_terminal_batch([0], [1.0]))
    assert_same_weights(agent.target, expected)


def test_twin_agent_exposes_the_active_optimizer():
    agent = make_twin_agent()
    assert agent.optimizer.param_groups[0]["params"][0] is next(agent.online.parameters())


def test_twin_agent_counts_updates_across_a_sync():
    agent = make_twin_agent(steps=200)
    agent.updates = 100
    agent.sync()
    agent.update(make_terminal_batch([0], [1.0]))
    assert agent.progress == 101 / 200


def test_twin_agent_can_be_copied():
    agent = make_twin_agent()
    assert copy.copy(agent).online is agent.online


def fill_twin_buffers():
    agent = make_twin_agent()
    add_transitions(agent, 400)
    return agent, [{item.state for item in read_buffer(twin.buffer)} for twin in agent.agents]


def test_twin_buffer_partitions_the_transitions():
    _, (first, second) = fill_twin_buffers()
    assert sorted([*first, *second]) == list(range(400))


@pytest.mark.parametrize("parity", [0, 1])
def test_twin_buffer_assigns_transitions_uniformly_at_random(parity):
    _, (first, _) = fill_twin_buffers()
    assert sum(state % 2 == parity for state in first) == approx(100, abs=35)


def test_twin_buffer_samples_from_the_active_agent():
    agent, (first, _) = fill_twin_buffers()
    assert {item.state for item in read_buffer(agent.buffer)} <= first


def test_twin_buffer_length_is_that_of_the_smaller_buffer():
    agent, states = fill_twin_buffers()
    assert len(agent.buffer) == min(map(len, states))


@pytest.mark.slow
def test_twin_agent_does_not_overestimate_pure_noise():
    make_config = partial(make_test_config, env="noise:Noise-v0", gamma=0.95, steps=3000, lr=0.003)
    dqn, twin = (
        lab.train(make_config(twin=twin, hidden=(64,), batch_size=32)).metrics[-1]["q_predicted"]
        for twin in (False, True)
    )
    assert abs(twin) < dqn / 4
