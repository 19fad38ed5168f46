"""Native vector environments, with the sequential collector as the oracle."""

import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import EpisodeCounterEnv, TransitionList, assert_same_weights, make_test_config

import ddqn_lab as lab
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.native import NativeBatch
from ddqn_lab.training.resuming import INEXACT_RESUME
from test_ddqn import StepCounterEnv, make_rng

make_cartpoles = partial(gym.make_vec, "CartPole-v1")


def prefer_parity(states):
    """Return Q-values for EpisodeCounterEnv that are not finite in any state with t > 4."""
    parity = states.sum(dim=1, keepdim=True) % 2
    return torch.cat([1 - parity, parity], dim=1) / (states[:, 2:] <= 4)


def create_batch(vector_env, template_env, max_episode_steps=None):
    template = EnvInstance(template_env, max_episode_steps)
    template.read_spaces()
    return NativeBatch(vector_env, template)


def collect_greedily(envs, iterations, network=prefer_parity, **settings):
    config = make_test_config(steps=10**6, epsilon_start=0, epsilon_end=0, **settings)
    collector = lab.Collector(config, envs, make_rng())
    transitions = TransitionList()
    for _ in range(iterations):
        collector.collect(network, transitions)
    collector.finish_step(transitions)
    return transitions


def test_transitions_follow_the_dynamics_if_a_masked_reset_resets_all_instances():
    env = gym.make("CartPole-v1").unwrapped
    batch = create_batch(make_cartpoles(8), env, max_episode_steps=10)
    transitions = collect_greedily(batch, 60, lambda states: torch.eye(2)[[0] * len(states)])
    for transition in transitions:
        env.reset()
        env.state = np.array(transition.state)
        next_state, _, terminated, *_ = env.step(transition.action)
        assert transition.next_state == pytest.approx(next_state, abs=1e-5)
        assert (transition.discount == 0) == terminated


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("steps", [61, 63])
def test_train_takes_exactly_the_configured_steps(mode, steps):
    vector_kwargs = dict(autoreset_mode=mode)
    make_vector_env = partial(
        make_cartpoles, vectorization_mode="sync", vector_kwargs=vector_kwargs
    )
    config = make_test_config(steps=steps, num_envs=3)
    assert lab.train(config, make_vector_env=make_vector_env).steps == steps


def test_collector_starts_no_vector_step_after_the_configured_steps():
    env = EpisodeCounterEnv(0, [(5, True)])
    batch = create_batch(SyncVectorEnv([lambda: env]), EpisodeCounterEnv(0, [(5, True)]))
    collector = lab.Collector(make_test_config(steps=2), batch, make_rng())
    transitions = TransitionList()
    for _ in range(4):
        collector.collect(prefer_parity, transitions)
    assert env.t == 2


@pytest.mark.parametrize("start, finish", [("send", "recv"), ("step_async", "step_wait")])
def test_update_runs_during_a_background_step(start, finish):
    events = []

    def make_vector_env(num_envs):
        env = make_cartpoles(num_envs)
        setattr(env, start, lambda actions: events.append(actions))
        setattr(env, finish, lambda: env.step(events.pop()))
        return env

    class ObservingAgent(lab.Agent):
        def update(self, batch):
            pending_counts.append(len(events))
            return super().update(batch)

    pending_counts = []
    config = make_test_config(steps=12, num_envs=4)
    lab.train(config, make_agent=ObservingAgent, make_vector_env=make_vector_env)
    assert pending_counts == [1, 1]


@pytest.mark.slow
def test_training_and_evaluation_call_a_subclass_step():
    class NegatingVectorEnv(AsyncVectorEnv):
        def step(self, actions):
            observations, rewards, *others = super().step(actions)
            return observations, -rewards, *others

    def make_vector_env(count):
        return NegatingVectorEnv([partial(StepCounterEnv, 5)] * count)

    (row,) = lab.train(make_test_config(num_envs=2), make_vector_env=make_vector_env).metrics
    assert row["train_return"] == row["return"] == -5


def test_instance_shows_its_previous_state_until_its_autoreset():
    """A final state may have no legal action."""
    make_env = partial(EpisodeCounterEnv, 0, [(5, True)])
    assert len(collect_greedily(create_batch(SyncVectorEnv([make_env]), make_env()), 8)) == 7


def test_masked_reset_of_all_instances_cancels_a_pending_autoreset():
    batch = create_batch(make_cartpoles(2), gym.make("CartPole-v1"), max_episode_steps=9)
    batch.reset([0, 0])
    batch.episode_lengths[0] = 8
    batch.env.unwrapped.state[2, 1] = 1  # the pole of instance 1 has fallen
    for expected_terminated in [False, True], [False, False]:
        batch.send(np.zeros(2, int))
        step = batch.receive()
        assert step.terminated.tolist() == expected_terminated
        assert step.has_stepped.all()


def test_learn_works_without_a_trainer():
    config = make_test_config(steps=10, num_envs=4)
    agent = lab.Agent(config, lambda: torch.nn.Linear(4, 2), make_rng())
    batch = create_batch(make_cartpoles(4), gym.make("CartPole-v1"))
    list(lab.learn(config, agent, lab.Collector(config, batch, make_rng())))
    assert len(agent.buffer) == 10


def test_seed_repeats_a_run():
    config = make_test_config(steps=200, num_envs=4, vectorization_mode="vector_entry_point")
    assert_same_weights(lab.train(config).network, lab.train(config).network)


def test_collector_overrides_apply():
    class CustomCollector(lab.Collector):
        def epsilon_greedy(self, values, epsilon):
            return 1

        def step(self, i, action):
            return super().step(i, action)._replace(reward=7.0)

    batch = create_batch(make_cartpoles(2), gym.make("CartPole-v1"))
    collector = CustomCollector(make_test_config(), batch, make_rng())
    transitions = TransitionList()
    for _ in range(20):
        collector.collect(torch.nn.Linear(4, 2), transitions)
    assert {(item.action, item.reward) for item in transitions} == {(1, 7.0)}


@pytest.mark.parametrize("make_vector_env", [None, make_cartpoles])
def test_step_override_cannot_change_an_action_that_was_taken(make_vector_env):
    class FlippingCollector(lab.Collector):
        def step(self, i, action):
            return super().step(i, 1 - action)

    with pytest.raises(lab.InputError, match="override Collector.select_action"):
        hooks = dict(make_collector=FlippingCollector, make_vector_env=make_vector_env)
        lab.train(make_test_config(), **hooks)


def test_instance_reads_its_own_attribute():
    factories = [partial(EpisodeCounterEnv, index, []) for index in (3, 8)]
    batch = create_batch(SyncVectorEnv(factories), factories[0]())
    assert batch[1].get_wrapper_attr("index") == 8


def test_resume_starts_new_episodes_and_says_so():
    arguments = dict(out="run", make_vector_env=make_cartpoles)
    lab.train(make_test_config(num_envs=2, steps=30), **arguments)
    result = lab.train(make_test_config(num_envs=2), resume=True, **arguments)
    assert INEXACT_RESUME in result.warnings


def test_resume_requires_the_same_hook():
    make_env = partial(gym.make, "CartPole-v1")
    stop = threading.Event()
    stop.set()
    lab.train(make_test_config(), make_env, out="run", stop=stop, make_vector_env=make_cartpoles)
    with pytest.raises(lab.InputError, match="the run had a make_vector_env"):
        lab.train(make_test_config(), make_env, out="run", resume=True)
