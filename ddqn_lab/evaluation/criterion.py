"""The step budget of evaluation, and the test of whether a policy solves its task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ddqn import SOLVED_MARGIN, reaches_threshold
from ddqn_lab.envs.checks import QFunction
from ddqn_lab.evaluation.episodes import Episode, Evaluator, compute_score, count_steps
from ddqn_lab.runtime import CONFIRMATION_STREAM

MIN_REJECTION_EPISODES = 10
MIN_SOLVED_EPISODES = 30  # the standard error of fewer is unreliable


@dataclass
class Budget:
    """Evaluation may take as many steps as training. Seconds would not repeat from a seed."""

    training_steps: float = math.inf  # so far
    max_training_steps: float = math.inf  # by the end of the run
    used_steps: int = 0

    @property
    def available_steps(self) -> float:
        return self.training_steps - self.used_steps

    @property
    def remaining_steps(self) -> float:
        return self.max_training_steps - self.used_steps

    def charge_episodes(self, episodes: list[Episode]) -> list[Episode]:
        self.used_steps += count_steps(episodes)
        return episodes


def meets_goal(episodes: Sequence[Episode], goal: float, standard_errors: float) -> bool:
    """Return whether the mean return exceeds `goal` by a margin, which may be negative."""
    score = compute_score(episodes)
    margin = standard_errors * score.standard_error if len(episodes) > 1 else 0
    return reaches_threshold(score.return_mean - margin, goal)


def is_significantly_above_goal(episodes: Sequence[Episode], goal: float) -> bool:
    """Among many evaluations, one will reach the goal by chance, so this requires a margin."""
    return len(episodes) >= MIN_SOLVED_EPISODES and meets_goal(episodes, goal, SOLVED_MARGIN)


def is_rejected(episodes: Sequence[Episode], goal: float, standard_errors: float = 0) -> bool:
    is_large_enough = len(episodes) >= MIN_REJECTION_EPISODES
    return is_large_enough and not meets_goal(episodes, goal, standard_errors)


def run_solved_test(
    evaluator: Evaluator, q: QFunction, row: Sequence[Episode], budget: Budget
) -> list[Episode] | None:
    """Return the final score's episodes if `q`, whose row is `row`, solves the task.

    A confirmation on new episodes has to show the margin, so that the final score is unbiased.
    If the budget has no room for one, the final score itself has to show it.
    """
    goal = evaluator.goal
    if not meets_goal(row, goal, standard_errors=-1):  # a row's fixed episodes may be hard ones
        return None
    final_count = evaluator.config.eval_episodes
    length = count_steps(row) / len(row)
    is_confirmed = budget.available_steps >= MIN_SOLVED_EPISODES * length
    if is_confirmed and not confirm_policy(evaluator, q, budget):
        return None
    # A final score that fails is charged too, so the rest of the run must be able to pay for it.
    is_too_small = not is_confirmed and final_count < MIN_SOLVED_EPISODES
    if is_too_small or budget.remaining_steps < final_count * length:
        return None
    episodes = evaluator.run_final_episodes(
        q, budget.remaining_steps, lambda sample: is_rejected(sample, goal, standard_errors=-1)
    )
    margin = 0 if is_confirmed else SOLVED_MARGIN
    is_complete = len(episodes) == final_count and not evaluator.has_run_out_of_steps(episodes)
    if is_complete and meets_goal(episodes, goal, margin):
        return episodes
    budget.charge_episodes(episodes)
    return None


def confirm_policy(evaluator: Evaluator, q: QFunction, budget: Budget) -> bool:
    """Run new episodes until they decide whether `q` is significantly above the goal."""
    goal = evaluator.goal

    def is_decided(sample: Sequence[Episode]) -> bool:
        return is_rejected(sample, goal) or is_significantly_above_goal(sample, goal)

    max_count = max(MIN_SOLVED_EPISODES, evaluator.config.eval_episodes)
    counts = MIN_REJECTION_EPISODES, MIN_SOLVED_EPISODES, max_count
    stream = CONFIRMATION_STREAM, budget.used_steps  # no two confirmations have the same
    episodes = evaluator.run_episodes(q, stream, counts, budget.available_steps, is_decided)
    is_complete = not evaluator.has_run_out_of_steps(budget.charge_episodes(episodes))
    return is_complete and is_significantly_above_goal(episodes, goal)
