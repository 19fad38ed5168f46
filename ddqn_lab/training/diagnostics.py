"""Warnings that say why a run did not learn."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ddqn_lab.config import Config
from ddqn_lab.envs.checks import QFunction
from ddqn_lab.envs.spaces import Observations
from ddqn_lab.evaluation.episodes import Score

MAX_VALUE_RATIO = 10  # of a Q-value to the largest possible return
BASELINE_EPISODES = 16  # the first of training, whose actions are mostly random


class BehaviorRecorder:
    """A Q-function that records what its greedy policy does."""

    def __init__(self, q: QFunction) -> None:
        self.q = q
        self.actions: set[int] = set()
        self.has_choice = False  # between two legal actions
        self.previous: Observations | None = None
        self.changed_count = 0  # of steps that changed the observation
        self.unchanged_count = 0

    def __call__(self, observations: Observations) -> np.ndarray:
        values = self.q(observations)
        if len(self.actions) < 2:
            self.actions.update(values.argmax(axis=1).tolist())
            self.has_choice |= int(np.isfinite(values).sum()) > len(values)
        if self.previous and len(self.previous) == len(observations):
            count = int(observations.find_equal_rows(self.previous).sum())
            self.unchanged_count += count
            self.changed_count += len(observations) - count
        self.previous = observations
        return values


def diagnose_schedule(config: Config, steps: int, updates: int, episodes: int) -> Iterator[str]:
    if updates == 0:
        yield (
            f"no update in {steps} steps: the first needs warmup={config.warmup} and "
            f"batch_size={config.samples} transitions"
        )
    elif updates < config.sync_every:
        yield f"no target network sync: sync_every={config.sync_every} exceeds {updates} updates"
    if episodes == 0:
        yield (
            f"no training episode ended: each of num_envs={config.num_envs} instances took only "
            f"{steps // config.num_envs} steps; raise steps, or lower num_envs"
        )


def diagnose_values(config: Config, q_predicted: float, max_abs_reward: float) -> Iterator[str]:
    if max_abs_reward == 0:
        yield "every training reward was 0; explore for longer, with a higher epsilon_steps"
    elif abs(q_predicted) * (1 - config.gamma) > MAX_VALUE_RATIO * max_abs_reward:
        yield (
            f"q_predicted={q_predicted:.3g} far exceeds max|reward| / (1 - gamma) = "
            f"{max_abs_reward / (1 - config.gamma):.3g}. If the observation shows the remaining "
            "time and the time limit is the task's real end, return terminated=True there, not "
            "truncated. Otherwise lower lr, or set layer_norm"
        )


def diagnose_policy(
    score: Score, first_returns: Sequence[float], behavior: BehaviorRecorder
) -> Iterator[str]:
    """Compare the final score with mostly random episodes, and name a likely cause."""
    is_no_better = False
    if len(first_returns) > 1:
        baseline = np.mean(first_returns)
        baseline_error = np.std(first_returns, ddof=1) / math.sqrt(len(first_returns))
        error = math.hypot(baseline_error, np.nan_to_num(score.standard_error))
        is_no_better = bool(error > 0 or baseline != score.return_mean)  # or all policies tie
        is_no_better &= bool(score.return_mean <= baseline + 2 * error)
    if is_no_better:
        yield (
            f"the final return of {score.return_mean:.4g} is not clearly above the {baseline:.4g} "
            "of the first, mostly random, episodes; raise steps, or check that the observation "
            "shows what the reward depends on"
        )
    if is_no_better and behavior.unchanged_count > behavior.changed_count > 0:
        yield (
            "on most steps the policy repeats an action that leaves the observation unchanged; "
            "if such actions are illegal, give the observation an action_mask"
        )
    elif len(behavior.actions) == 1 and behavior.has_choice and behavior.changed_count:
        yield (
            f"the policy takes action index {min(behavior.actions)} in every state; unless that is "
            "optimal, raise steps, or lower gamma if an action has only short-term effects"
        )
