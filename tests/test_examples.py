"""The defining behavior of each small program in examples/."""

from dataclasses import replace
from itertools import cycle

import dueling
import gymnasium as gym
import numpy as np
import pixels
import pytest
import shop
import taxi
import torch
from helpers import (
    make_fast_config,
    make_state,
    make_terminal_batch,
    make_test_config,
    read_summary,
)
from prioritized import PrioritizedAgent
from pytest import approx

import ddqn_lab as lab
from test_ddqn import SEED, ChainEnv, make_constant_network, make_rng, make_scripted_reward_factory

CHAIN_SETTINGS = dict(gamma=0.8, epsilon_end=1, batch_size=32, max_episode_steps=50)


def assert_optimal_on_chain(network):
    expected = ChainEnv.run_value_iteration(gamma=0.8)
    assert network(torch.eye(3)).detach().numpy() == approx(expected, abs=0.04)


def test_dueling_values_average_to_the_state_value():
    network = dueling.Dueling((3,), action_count=4)
    states = torch.randn(5, 3)
    expected = network.value(network.body(states)).squeeze(1)
    torch.testing.assert_close(network(states).mean(dim=1), expected)


def test_dueling_converges_to_value_iteration():
    config = make_test_config(steps=800, optimizer="adam", lr=0.0001, **CHAIN_SETTINGS)
    assert_optimal_on_chain(lab.train(config, ChainEnv, dueling.Dueling).network)


@pytest.fixture
def prioritized_agent():
    """An agent that cannot learn, whose two transitions have the priorities 1 and 32 ** 0.6 = 8."""
    agent = PrioritizedAgent(lab.Config(lr=1e-30), lambda: make_constant_network(0), make_rng())
    for reward in 1.0, 32.0:
        agent.buffer.add(lab.Transition(make_state(0), 0, reward, make_state(0), 0.0))
    agent.update(agent.buffer.sample(100))
    return agent


def test_prioritized_buffer_samples_in_proportion_to_priority(prioritized_agent):
    rewards = prioritized_agent.buffer.sample(9000).rewards.numpy()
    assert np.mean(rewards == 32) == approx(8 / 9, abs=0.02)


def test_prioritized_agent_applies_importance_weights(prioritized_agent):
    prioritized_agent.updates = prioritized_agent.config.steps // 2
    beta = 0.7  # halfway from 0.4 to 1
    batch = prioritized_agent.buffer.sample(100)
    errors = batch.rewards.numpy()
    expected_loss = np.mean(np.where(errors == 32, 8**-beta, 1) * errors**2 / 2)
    assert prioritized_agent.update(batch) == approx(expected_loss, rel=1e-4)


def test_prioritized_buffer_gives_a_new_transition_the_highest_priority(prioritized_agent):
    prioritized_agent.buffer.add(lab.Transition(make_state(0), 0, 0.0, make_state(0), 0.0))
    expected = [1, 8, 8]
    assert prioritized_agent.buffer.priorities[:3] == approx(expected, rel=1e-4)


def test_prioritized_agent_converges_with_a_buffer_that_wraps():
    config = make_test_config(
        steps=1500, eval_every=1500, hidden=(32,), buffer_size=500, **CHAIN_SETTINGS
    )
    assert_optimal_on_chain(lab.train(config, ChainEnv, make_agent=PrioritizedAgent).network)


def test_prioritized_agent_converges_to_the_mean_of_a_skewed_reward():
    rewards = [0.0] * 9 + [10.0]
    settings = dict(optimizer="adam", lr=0.005, batch_size=256, eval_every=10**6, buffer_size=1000)
    config = make_test_config(steps=3000, epsilon_end=1, **settings)
    hooks = dict(make_network=lambda *_: make_constant_network(0, 0), make_agent=PrioritizedAgent)
    network = lab.train(config, make_scripted_reward_factory(cycle(rewards)), **hooks).network
    assert network.bias.mean().item() == approx(np.mean(rewards), abs=0.15)


def test_shop_observes_the_orders_in_transit():
    env = shop.Shop()
    env.reset(seed=SEED)
    env.step(shop.ORDER_SIZES.index(500))
    (_, *in_transit), *_ = env.step(shop.ORDER_SIZES.index(100))
    assert in_transit == [500, 100]


def test_shop_is_learned_in_dollars():
    min_profit = 105_000  # without normalization it stays under 60,000
    assert lab.train(make_fast_config(env="Shop-v0", steps=15_000)).score.return_mean > min_profit


def test_taxi_takes_every_action_but_only_where_legal():
    actions = set()

    class LegalityChecker(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            actions.add(action)
            return self.env.step(action)

    config = replace(taxi.CONFIG, seed=SEED, steps=3000, eval_episodes=2)
    lab.train(config, lambda: LegalityChecker(taxi.make_env()))
    assert actions == set(range(6))


def test_linear_lr_decay_agent_lowers_the_rate_each_iteration():
    config = make_test_config(steps=8, num_envs=2, lr=0.4)
    agent = pixels.LinearLrDecayAgent(config, lambda: make_constant_network(0, 1), make_rng())
    for expected_rate in 0.4, 0.3, 0.2, 0.1:
        agent.update(make_terminal_batch([0], [1.0]))
        assert agent.optimizer.param_groups[0]["lr"] == approx(expected_rate)


@pytest.fixture
def games():
    pytest.importorskip("minatar", reason="needs the games extra")
    import games

    return games


def test_games_uses_the_papers_setting(games):
    env = gym.make(games.ENV_IDS["Asterix"])
    game = env.unwrapped.game
    setting = dict(
        actions=env.action_space.n, sticky=game.sticky_action_prob, ramping=game.env.ramping
    )
    assert setting == dict(actions=6, sticky=0.1, ramping=True)


def test_games_renders_a_model_that_it_trained(games, run_example, capsys):
    run_example("games", "Breakout --steps 640 --warmup 0 --eval-episodes 3 --out run")
    run_example("games", "--load run --render --eval-episodes 1")
    assert "MinAtar/Breakout-v0: return" in capsys.readouterr().out


def test_games_resumes_without_the_games_name(games, run_example):
    run_example("games", "Breakout --steps 64 --eval-episodes 1 --out run")
    run_example("games", "--resume run --steps 128")
    assert read_summary()["steps"] == 128


def test_games_runs_freeway_to_its_own_end(games, run_example):
    run_example("games", "Freeway --steps 1 --num-envs 1 --eval-episodes 1 --out run")
    assert read_summary()["cut"] == 0
