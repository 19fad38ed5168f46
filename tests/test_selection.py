import math
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    ActionRewardEnv,
    InstanceRecorder,
    assert_same_weights,
    make_evaluator,
    make_test_config,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ddqn_lab as lab
from ddqn_lab.evaluation.episodes import Episode
from ddqn_lab.evaluation.selection import BestModel, ModelSelector, compute_rank
from ddqn_lab.learning.networks import compute_q_values
from test_ddqn import SequentialDatasetEnv, StepCounterEnv, make_constant_network


def make_q(network):
    return partial(compute_q_values, network, device="cpu")


def make_policy(action):
    return make_constant_network(*np.eye(3)[action])


def make_selector(make_env, **settings):
    defaults = dict(steps=10**6, row_episodes=10, eval_episodes=100)
    return ModelSelector(make_evaluator(make_env, **defaults | settings), make_policy(0))


def evaluate_actions(selector, actions, steps=10**5):
    return [selector.evaluate(make_policy(action), steps, make_q) for action in actions]


def get_best_action(selector):
    return selector.best.network.bias.argmax().item()


class LateLossEnv(SequentialDatasetEnv):
    """Action 0 pays 1. Action 1 pays 2 in the first 10 episodes after a seed, and then 0."""

    def __init__(self):
        super().__init__([])
        self.action_space = ActionRewardEnv([0] * 3).action_space
        self.get_reward = lambda t: [1, 2 * (self.index < 10), 3][self.actions[-1]]


# Rows


def test_rows_run_the_same_episodes():
    selector = make_selector(partial(ActionRewardEnv, [0, 0, 5], noise_std=1))
    first, second, third = (score.returns for score in evaluate_actions(selector, [0, 1, 2]))
    assert first == second == pytest.approx(np.subtract(third, 5))
    assert len(set(first)) == 10


@pytest.mark.parametrize(
    "rewards, expected", [([0, 1e-6, 0], 1), ([1e-6, 0, 0], 0), ([0, 0, 0], 2)]
)
def test_selector_keeps_the_latest_of_the_best_rows(rewards, expected):
    selector = make_selector(partial(ActionRewardEnv, rewards, noise_std=1))
    evaluate_actions(selector, [0, 1, 2])
    assert get_best_action(selector) == expected


@pytest.mark.parametrize(
    "totals, is_cut, count, expected",
    [([-1, -3], False, 2, -2), ([-1], False, 2, -math.inf), ([-1], True, 1, -math.inf),
     ([6], True, 2, 3), ([0], True, 1, -math.inf)],
)  # fmt: skip
def test_rank_of_an_incomplete_sample_is_no_overestimate(totals, is_cut, count, expected):
    episodes = [Episode(total, 0, 0, 1, is_cut, {}) for total in totals]
    assert compute_rank(episodes, count) == expected


@pytest.mark.parametrize("row_rank", [1, None])
@pytest.mark.parametrize("action, expected", [(1, 0), (2, 2)])
def test_final_model_is_replaced_only_after_a_larger_sample(row_rank, action, expected):
    selector = make_selector(LateLossEnv)
    selector.set_best(BestModel(make_policy(0), row_rank=row_rank))
    evaluate_actions(selector, [action, 1])
    assert get_best_action(selector) == expected


@pytest.mark.parametrize("row_rank, expected", [(1, 2), (None, 0)])
def test_rows_decide_if_no_larger_sample_fits_the_budget(row_rank, expected):
    selector = make_selector(LateLossEnv)
    selector.set_best(BestModel(make_policy(0), row_rank=row_rank))
    evaluate_actions(selector, [2], steps=20)
    assert get_best_action(selector) == expected


def test_model_without_a_row_is_compared_once_the_budget_allows():
    selector = make_selector(LateLossEnv)
    selector.set_best(BestModel(make_policy(0)))
    for steps in range(10, 60, 10):
        evaluate_actions(selector, [2], steps)
    assert get_best_action(selector) == 2


@pytest.mark.parametrize("best, latest, expected", [(1, 0, 0), (2, 0, 2)])
def test_finalize_compares_the_latest_weights_on_a_larger_sample(best, latest, expected):
    selector = make_selector(LateLossEnv)
    evaluate_actions(selector, [best, latest])
    model = selector.finalize(make_policy(latest), 10**5, make_q)
    assert model.network.bias.argmax() == expected


def test_solving_weights_replace_a_higher_row():
    selector = make_selector(LateLossEnv, goal=0.9)
    evaluate_actions(selector, [1, 0])
    assert (selector.is_solved, get_best_action(selector)) == (True, 0)


# The budget


@settings(max_examples=25)
@given(
    length=st.sampled_from([1, 7, 60, 400, 10**9]),
    goal=st.sampled_from([None, 0, 10**12]),
    eval_envs=st.integers(1, 3),
    eval_every=st.sampled_from([50, 400]),
    steps=st.integers(1, 1500),
)
def test_evaluation_takes_at_most_the_steps_of_training(length, goal, eval_envs, eval_every, steps):
    def loop(config, agent, collector):
        for env in instances:
            env.actions.clear()  # those of the checks before training
        while collector.steps < config.steps:
            collector.steps += 1
            agent.online.bias.data += 1
            yield 0.0

    instances = InstanceRecorder(partial(StepCounterEnv, length))
    config = make_test_config(
        steps=steps, goal=goal, eval_envs=eval_envs, eval_every=eval_every, row_episodes=4,
        eval_episodes=3, max_episode_steps=2000,
    )  # fmt: skip
    result = lab.train(config, instances, lambda *_: make_constant_network(0, 1), loop=loop)
    evaluation_steps = sum(len(env.actions) for env in instances) - sum(result.score.returns)
    assert evaluation_steps <= result.steps


def test_short_run_of_one_step_episodes_evaluates_a_few_hundred():
    instances = InstanceRecorder(partial(ActionRewardEnv, [0, 1], noise_std=1))
    lab.train(lab.Config(steps=1280, hidden=()), instances)
    assert sum(len(env.actions) for env in instances[1:]) < 500


def test_row_is_skipped_until_it_fits_the_budget():
    selector = make_selector(partial(StepCounterEnv, 10))
    scores = [evaluate_actions(selector, [0], steps)[0] for steps in (100, 199, 200)]
    assert [score.episodes for score in scores] == [10, 0, 10]


def test_row_waits_for_twice_the_steps_after_it_was_cut():
    selector = make_selector(partial(StepCounterEnv, 3000), row_episodes=1)
    scores = [evaluate_actions(selector, [0], steps)[0] for steps in range(1000, 8000, 1000)]
    assert [score.return_mean for score in scores if score.episodes] == [1000, 2000, 3000]


def test_budget_keeps_room_for_the_last_row():
    selector = make_selector(partial(StepCounterEnv, 10), steps=250)
    scores = [evaluate_actions(selector, [0], steps)[0] for steps in (100, 200, 250)]
    assert [score.episodes for score in scores] == [10, 0, 10]


def test_gymnasium_task_has_no_budget():
    selector = make_selector(None, steps=1)
    assert selector.evaluate(nn.Linear(4, 2), 1, make_q).episodes == 10


# State


def test_selector_continues_from_its_state_dict():
    original, restored = (make_selector(LateLossEnv) for _ in range(2))
    evaluate_actions(original, [2], steps=10)
    restored.load_state_dict(original.state_dict())
    assert [evaluate_actions(restored, [0], steps)[0].episodes for steps in (19, 20)] == [0, 10]
    assert get_best_action(restored) == 2


def test_restore_best_keeps_the_newer_model():
    selector = make_selector(LateLossEnv)
    evaluate_actions(selector, [0])
    older = selector.state_dict()["best"]
    evaluate_actions(selector, [2])
    selector.restore_best(older)
    assert get_best_action(selector) == 2


def test_snapshots_are_independent():
    selector = make_selector(LateLossEnv)
    first = selector.create_snapshot(make_policy(1).state_dict())
    selector.create_snapshot(make_policy(2).state_dict())
    assert first.bias.argmax() == 1


def test_selector_snapshots_a_network_that_cannot_be_copied_after_an_update():
    network = nn.Sequential(nn.utils.spectral_norm(nn.Linear(1, 1)))
    selector = ModelSelector(make_evaluator(StepCounterEnv), network)
    network(torch.ones(1))  # leaves a non-leaf tensor in the module
    assert_same_weights(selector.create_snapshot(network.state_dict()), network)
