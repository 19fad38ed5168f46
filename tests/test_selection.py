import math
from functools import partial
from itertools import chain, cycle, repeat
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import (
    ActionRewardEnv,
    InstanceRecorder,
    assert_same_weights,
    make_evaluator,
    make_q_function,
)
from torch import nn

from ddqn_lab import Score
from ddqn_lab.evaluation import compute_score
from ddqn_lab.selection import (
    BestModelTracker,
    ScoredNetwork,
    SolvedCriterion,
    is_significantly_above_goal,
    select_best_candidate,
)
from test_ddqn import StepCounterEnv, make_constant_network, make_scripted_reward_factory

Q = make_q_function(0, 1)


class Outcome(NamedTuple):
    solved: bool
    episode_count: int  # of the periodic evaluation, its confirmation and the final score
    reported_count: int


def make_criterion(make_env, **settings):
    """Return a criterion, and the list of its instances. The final score uses the same ones."""
    instances = InstanceRecorder(make_env)
    evaluator = make_evaluator(instances, **dict(eval_episodes=100) | settings)
    episode_count = evaluator.config.eval_episodes
    criterion = SolvedCriterion(
        evaluator, lambda q: compute_score(evaluator.run_episodes(q, episode_count))
    )
    return criterion, instances


def count_env_steps(instances):
    return sum(len(env.actions) for env in instances)


def evaluate_rewards(rewards, goal, training_steps=10**6, **settings):
    criterion, instances = make_criterion(
        make_scripted_reward_factory(rewards), goal=goal, **settings
    )
    score, solved = criterion.evaluate(Q, training_steps)
    return Outcome(solved, count_env_steps(instances), score.episodes)


@pytest.mark.parametrize(
    "goal, pattern, expected",
    [
        pytest.param(1.25, [0, 2], Outcome(False, 3, 3), id="over 1 standard error below"),
        pytest.param(1.15, [0, 2], Outcome(False, 10, 10), id="under 1 standard error below"),
        pytest.param(math.inf, [0, 2], Outcome(False, 10, 10), id="no goal"),
        pytest.param(
            0.9, [1] * 10 + [0] * 20, Outcome(False, 30, 30), id="first 10 pass by chance"
        ),
        pytest.param(0.71, [0, 2], Outcome(False, 100, 100), id="2.9 standard errors above"),
        pytest.param(0.69, [0, 2], Outcome(True, 200, 100), id="3.1 standard errors above"),
        pytest.param(0.1, [0, 2], Outcome(True, 130, 100), id="far above"),
    ],
)
@pytest.mark.parametrize("eval_envs", [1, 25])
def test_criterion_stops_as_soon_as_it_has_decided(goal, pattern, expected, eval_envs):
    assert evaluate_rewards(cycle(pattern), goal, eval_envs=eval_envs) == expected


@pytest.mark.parametrize(
    "eval_episodes, goal, expected_count",
    [(1, 1, 30 + 1), (200, 1, 60 + 200), (400, 1, 40 + 400), (11, 2, 2), (31, 2, 3), (20, 2, 2)],
)
def test_criterion_sample_sizes_follow_eval_episodes(eval_episodes, goal, expected_count):
    outcome = evaluate_rewards(repeat(1), goal, eval_episodes=eval_episodes)
    assert outcome.episode_count == expected_count


@pytest.mark.parametrize("goal, expected_solved", [(0.89, True), (0.91, False)])
def test_criterion_requires_one_standard_error_after_a_short_sample(goal, expected_solved):
    rewards = chain(repeat(1, 30), cycle([0, 2]))
    assert evaluate_rewards(rewards, goal).solved == expected_solved


@pytest.mark.parametrize("final_reward, expected_solved", [(1.3, True), (1.1, False)])
def test_criterion_requires_no_margin_after_a_full_sample(final_reward, expected_solved):
    rewards = chain([0, 2] * 50, cycle([0, final_reward]))
    assert evaluate_rewards(rewards, goal=0.6).solved == expected_solved


@pytest.mark.parametrize("reward, length, goal", [(0.1, 10, 1), (np.float32(0.7), 1, 0.7)])
@pytest.mark.parametrize("goal_factor, expected_solved", [(1, True), (1.0001, False)])
def test_criterion_tolerates_only_rounding(reward, length, goal, goal_factor, expected_solved):
    make_env = partial(StepCounterEnv, length, get_reward=lambda t: reward)
    criterion, _ = make_criterion(make_env, goal=goal * goal_factor)
    _, solved = criterion.evaluate(Q, training_steps=10**6)
    assert solved == expected_solved


@pytest.mark.parametrize("episodes, expected", [(29, False), (30, True)])
def test_significance_requires_30_episodes(episodes, expected):
    assert is_significantly_above_goal(Score(9, 0, episodes=episodes), goal=1) == expected


# The step budget


@pytest.mark.parametrize("length", [200, 700, 5000, 10**9])
@pytest.mark.parametrize("goal", [math.inf, 10**9])
@pytest.mark.parametrize("eval_envs", [1, 2])
def test_criterion_takes_at_most_as_many_steps_as_training(length, goal, eval_envs):
    make_env = partial(StepCounterEnv, length)
    criterion, instances = make_criterion(make_env, goal=goal, eval_envs=eval_envs)
    for training_steps in 2000, 4000, 6000, 8000:
        criterion.evaluate(Q, training_steps)
        assert count_env_steps(instances) <= training_steps


@pytest.mark.parametrize("eval_envs", [1, 4])
def test_criterion_runs_as_many_episodes_as_fit_the_budget(eval_envs):
    criterion, _ = make_criterion(partial(StepCounterEnv, 10), eval_envs=eval_envs)
    counts = [criterion.evaluate(Q, steps)[0].episodes for steps in (45, 49, 50, 120, 999)]
    expected = [4, 0, 1, 7, 10]
    assert counts == expected


def test_criterion_doubles_the_step_limit_until_a_long_episode_ends():
    criterion, _ = make_criterion(partial(StepCounterEnv, 3000))
    scores = [criterion.evaluate(Q, steps)[0] for steps in range(1000, 8000, 1000)]
    expected = [1000, 2000, 3000]
    assert [score.return_mean for score in scores if score.episodes] == expected


def test_criterion_cuts_no_episode_before_1000_steps():
    criterion, _ = make_criterion(partial(StepCounterEnv, 1001))
    score, _ = criterion.evaluate(Q, training_steps=1)
    assert score.return_mean == 1000


def test_criterion_has_no_budget_for_a_gymnasium_task():
    criterion = SolvedCriterion(make_evaluator(None, eval_episodes=100, goal=math.inf), None)
    criterion.evaluate(Q, training_steps=1)
    score, _ = criterion.evaluate(Q, training_steps=2)
    assert score.episodes == criterion.periodic_episode_count


def test_criterion_confirms_on_a_full_sample_whatever_the_periodic_budget():
    assert evaluate_rewards(repeat(1), goal=1, training_steps=1) == Outcome(True, 130, 100)


def test_criterion_rejects_after_10_episodes_of_a_confirmation():
    rewards = chain([1], repeat(0))
    assert evaluate_rewards(rewards, goal=1, training_steps=1) == Outcome(False, 10, 10)


@pytest.mark.parametrize("training_steps, expected_solved", [(119, False), (120, True)])
def test_criterion_waits_until_training_has_paid_for_a_failed_confirmation(
    training_steps, expected_solved
):
    rewards = chain(repeat(1, 30), repeat(0, 100), repeat(1))  # 120 after the periodic 10
    criterion, _ = make_criterion(make_scripted_reward_factory(rewards), goal=1)
    criterion.evaluate(Q, training_steps=10)
    _, solved = criterion.evaluate(Q, training_steps)
    assert solved == expected_solved


def test_criterion_confirms_no_further_after_a_cut_below_the_goal():
    lengths = chain([5] * 10, repeat(10**9))

    class StallingEnv(StepCounterEnv):
        def reset(self, seed=None, options=None):
            self.length = next(lengths)
            self.get_reward = lambda t: float(self.length == 5)
            return super().reset(seed=seed)

    criterion, instances = make_criterion(StallingEnv, goal=1)
    score, solved = criterion.evaluate(Q, training_steps=2000)
    assert Outcome(solved, count_env_steps(instances), score.episodes) == Outcome(False, 2050, 11)


def test_criterion_continues_from_its_state_dict():
    original, _ = make_criterion(partial(StepCounterEnv, 10), goal=10)
    original.evaluate(Q, training_steps=25)
    restored, _ = make_criterion(partial(StepCounterEnv, 10), goal=10)
    restored.load_state_dict(original.state_dict())
    assert restored.evaluate(Q, training_steps=45) == original.evaluate(Q, training_steps=45)


# Final model selection


def make_candidates(action_count):
    return [make_q_function(*row) for row in np.eye(action_count)]


@pytest.mark.parametrize(
    "rewards, expected", [([0, 1e-6, 0], 1), ([0, 0, 1e-6], 2), ([0, 0, 0], 0)]
)
def test_select_best_candidate_compares_on_the_same_episodes(rewards, expected):
    evaluator = make_evaluator(partial(ActionRewardEnv, rewards, noise_std=1))
    assert select_best_candidate(evaluator, make_candidates(3), training_steps=1) == expected


def test_select_best_candidate_sees_a_rare_reward():
    class LotteryEnv(ActionRewardEnv):
        def draw_reward(self, t):
            return 100 * (self.np_random.random() < 0.05) if self.actions[-1] else 1

    evaluator = make_evaluator(partial(LotteryEnv, [0, 0]), eval_episodes=20)
    assert select_best_candidate(evaluator, make_candidates(2), training_steps=1) == 1


@pytest.mark.parametrize(
    "length, candidate_count, training_steps, expected_steps",
    [
        pytest.param(10, 1, 8000, 0, id="one candidate"),
        pytest.param(10, 2, 1, 100, id="50 steps per eval_episodes"),
        pytest.param(10, 2, 4000, 500, id="an eighth of training"),
        pytest.param(1, 2, 4000, 100, id="25 times eval_episodes"),
        pytest.param(10**9, 2, 1, 2000, id="cut at 1000"),
        pytest.param(10**9, 2, 3000, 3000, id="cut at half of training"),
    ],
)
def test_select_best_candidate_keeps_to_its_budget(
    length, candidate_count, training_steps, expected_steps
):
    instances = InstanceRecorder(partial(StepCounterEnv, length))
    select_best_candidate(make_evaluator(instances), [Q] * candidate_count, training_steps)
    assert count_env_steps(instances) == expected_steps


def track_scores(scores, is_last_solving=False):
    """Return a tracker that has seen `scores`. Each network's bias is the index of its score."""
    tracker = BestModelTracker(make_constant_network(0))
    for index, score in enumerate(scores):
        is_solving = is_last_solving and index == len(scores) - 1
        tracker.add(ScoredNetwork(score, make_constant_network(index)), is_solving)
    return tracker


def get_indices(tracker):
    return [network.bias.item() for _, network in tracker.best_models]


@pytest.mark.parametrize(
    "returns, cuts, expected_indices",
    [
        pytest.param([1, 4, 2, 3], [0] * 4, [1, 3, 2], id="the best three"),
        pytest.param([1, 1], [0, 0], [1, 0], id="the later wins a tie"),
        pytest.param([-0.5, -20], [1, 0], [1, 0], id="a cut loss ranks last"),
        pytest.param([0, -20, 0.5], [1, 0, 1], [2, 0, 1], id="a cut gain counts"),
    ],
)
def test_tracker_ranks_by_return(returns, cuts, expected_indices):
    scores = [Score(mean, episodes=1, cut=cut) for mean, cut in zip(returns, cuts, strict=True)]
    assert get_indices(track_scores(scores)) == expected_indices


def test_tracker_ignores_a_skipped_evaluation():
    assert get_indices(track_scores([Score()])) == []


def test_tracker_prefers_the_solving_network_to_a_higher_return():
    scores = [Score(9, episodes=1), Score(5, episodes=100)]
    assert get_indices(track_scores(scores, is_last_solving=True)) == [1]


def test_tracker_snapshots_are_independent():
    tracker = track_scores([])
    first = tracker.create_snapshot(make_constant_network(1).state_dict())
    tracker.create_snapshot(make_constant_network(2).state_dict())
    assert first.bias.item() == 1


def test_tracker_continues_from_its_state_dict():
    restored = track_scores([])
    restored.load_state_dict(
        track_scores([Score(1, episodes=1), Score(3, episodes=1)]).state_dict()
    )
    restored.add(ScoredNetwork(Score(2, episodes=1), make_constant_network(9)), is_solving=False)
    assert get_indices(restored) == [1, 9, 0]


def test_tracker_snapshots_a_network_that_cannot_be_copied_after_an_update():
    network = nn.Sequential(nn.utils.spectral_norm(nn.Linear(1, 1)))
    tracker = BestModelTracker(network)
    network(torch.ones(1))  # leaves a non-leaf tensor in the module
    assert_same_weights(tracker.create_snapshot(network.state_dict()), network)


@pytest.mark.parametrize("training_steps, expected_solved", [(89, False), (90, True)])
def test_criterion_charges_every_stage_of_a_failed_confirmation(training_steps, expected_solved):
    rewards = chain([0, 2] * 50, repeat(2))
    criterion, _ = make_criterion(make_scripted_reward_factory(rewards), goal=0.9)
    criterion.evaluate(Q, training_steps=10)
    _, solved = criterion.evaluate(Q, training_steps)
    assert solved == expected_solved


def test_criterion_does_not_charge_a_successful_confirmation():
    criterion, _ = make_criterion(make_scripted_reward_factory(repeat(1)), goal=1)
    criterion.evaluate(Q, training_steps=1)
    _, solved = criterion.evaluate(Q, training_steps=2)
    assert solved


def test_criterion_gives_one_instance_the_whole_budget():
    criterion, _ = make_criterion(partial(StepCounterEnv, 3000))
    score, _ = criterion.evaluate(Q, training_steps=3000)
    assert score.cut == 0


def test_criterion_runs_no_episode_after_an_endless_one(monkeypatch):
    monkeypatch.setattr("ddqn_lab.envs.DEFAULT_MAX_EPISODE_STEPS", 50)
    criterion, _ = make_criterion(partial(StepCounterEnv, 99))
    score, _ = criterion.evaluate(Q, training_steps=10**6)
    assert score.episodes == 1
