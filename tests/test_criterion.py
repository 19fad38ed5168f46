import math
from functools import partial
from itertools import chain, cycle, repeat

import numpy as np
import pytest
from helpers import make_evaluator, make_q_function

from ddqn_lab.evaluation.criterion import Budget, is_significantly_above_goal, run_solved_test
from ddqn_lab.evaluation.episodes import Episode
from test_ddqn import StepCounterEnv, make_scripted_reward_factory

Q = make_q_function(0, 1)


def make_episodes(returns, length=1):
    return [Episode(total_reward, 0, 0, length, False, {}) for total_reward in returns]


def run_test(rewards, goal, row=(9, 9), budget=None, **settings):
    """Return whether one-step episodes that pay `rewards` solve the task, and how many ran."""
    drawn = []

    def record_rewards():
        for reward in rewards:
            drawn.append(reward)
            yield reward

    make_env = make_scripted_reward_factory(record_rewards())
    evaluator = make_evaluator(make_env, goal=goal, **dict(eval_episodes=100) | settings)
    episodes = run_solved_test(evaluator, Q, make_episodes(row), budget or Budget())
    return bool(episodes), len(drawn)


@pytest.mark.parametrize(
    "goal, rewards, expected",
    [
        pytest.param(math.inf, repeat(1), (False, 0), id="no goal"),
        pytest.param(1.1, cycle([0, 2]), (False, 10), id="below the goal"),
        pytest.param(0.9, chain([1] * 10, repeat(0)), (False, 12), id="10 pass by chance"),
        pytest.param(0.705, cycle([0, 2]), (False, 100), id="under 3 standard errors above"),
        pytest.param(0.1, cycle([0, 2]), (True, 130), id="far above"),
        pytest.param(1, repeat(1), (True, 130), id="at the goal, without variance"),
        pytest.param(1, chain([1] * 30, repeat(0)), (False, 40), id="the final score fails"),
        pytest.param(1, chain([1] * 30, cycle([2, 0])), (True, 130), id="it needs no margin"),
    ],
)
def test_solved_test_stops_as_soon_as_it_has_decided(goal, rewards, expected):
    assert run_test(rewards, goal) == expected


@pytest.mark.parametrize("goal, expected_solved", [(1.99, True), (2.01, False)])
def test_solved_test_starts_if_the_row_is_within_a_standard_error(goal, expected_solved):
    solved, _ = run_test(repeat(9), goal, row=[0, 2])
    assert solved == expected_solved


@pytest.mark.parametrize("goal, expected_solved", [(0.69, True), (0.7, False)])
def test_final_score_needs_the_margin_if_no_confirmation_fits_the_budget(goal, expected_solved):
    budget = Budget(training_steps=29)
    assert run_test(cycle([0, 2]), goal, budget=budget) == (expected_solved, 100)


def test_final_score_of_under_30_episodes_cannot_replace_a_confirmation():
    assert run_test(repeat(1), 1, budget=Budget(training_steps=29), eval_episodes=29) == (False, 0)


@pytest.mark.parametrize("max_steps, expected", [(99, (False, 0)), (100, (True, 100))])
def test_final_score_starts_only_if_the_run_can_pay_for_its_failure(max_steps, expected):
    assert run_test(repeat(1), 1, budget=Budget(0, max_steps)) == expected


@pytest.mark.parametrize("final_reward, expected_steps", [(1, 30), (0, 40)])
def test_budget_is_charged_for_all_but_a_successful_final_score(final_reward, expected_steps):
    budget = Budget()
    run_test(chain([1] * 30, repeat(final_reward)), 1, budget=budget)
    assert budget.used_steps == expected_steps


@pytest.mark.parametrize("goal, expected_solved", [(0.7, True), (0.70007, False)])
def test_solved_test_tolerates_only_rounding(goal, expected_solved):
    solved, _ = run_test(repeat(np.float32(0.7)), goal)
    assert solved == expected_solved


@pytest.mark.parametrize("count, expected", [(29, False), (30, True)])
def test_significance_requires_30_episodes(count, expected):
    assert is_significantly_above_goal(make_episodes([9] * count), goal=1) == expected


@pytest.mark.slow
@pytest.mark.parametrize("training_steps", [0, math.inf])
def test_policy_just_below_the_goal_is_rarely_solved(training_steps):
    rewards = iter(np.random.default_rng(0).normal(-0.01, 1, 10**5))
    outcomes = [run_test(rewards, 0, budget=Budget(training_steps))[0] for _ in range(200)]
    assert np.mean(outcomes) <= 0.01


@pytest.mark.parametrize("budget", [Budget(0, 60), Budget(60)], ids=["final", "confirmation"])
def test_episodes_that_the_budget_cut_before_their_losses_solve_nothing(budget):
    make_env = partial(StepCounterEnv, 3, get_reward=lambda t: -9 * (t == 3))
    evaluator = make_evaluator(make_env, goal=-5, eval_episodes=30, eval_envs=30)
    assert run_solved_test(evaluator, Q, make_episodes([0, 0]), budget) is None
