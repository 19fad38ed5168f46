"""Which weights a run keeps: only those that did at least as well on the same episodes."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ddqn_lab.envs.checks import QFunction
from ddqn_lab.evaluation.criterion import Budget, run_solved_test
from ddqn_lab.evaluation.episodes import Episode, Evaluator, Score, compute_score, count_steps
from ddqn_lab.runtime import ROW_STREAM, SELECTION_STREAM

type MakeQ = Callable[[nn.Module], QFunction]


class BestModel(NamedTuple):
    network: nn.Module
    score: Score = Score()  # its final score, or else its row's
    row_rank: float | None = None  # None if it has had no row in this run
    is_final: bool = True  # a run ended with it, so a row is too small a sample to replace it
    version: int = 0  # rises with each change, so that the newer of two saved copies is known


def compute_rank(episodes: Sequence[Episode], count: int) -> float:
    """Return the mean return over `count` episodes, of which any that did not run count as 0.

    An episode that was cut at a negative total would have lost more, so that ranks last.
    """
    total = sum(episode.total_reward for episode in episodes)
    is_complete = len(episodes) == count and not any(episode.is_cut for episode in episodes)
    return total / count if is_complete or total > 0 else -math.inf


class ModelSelector:
    """Evaluates snapshots of a network within the budget, and keeps the best.

    A method changes the state only when it returns, so an interrupt leaves none half done.
    """

    def __init__(self, evaluator: Evaluator, network: nn.Module) -> None:
        self.evaluator = evaluator
        self.config = evaluator.config
        self.network_template = copy.deepcopy(network)  # torch may refuse to copy a trained one
        self.best: BestModel | None = None
        self.is_solved = False
        self.used_steps = 0
        self.row_steps = 0  # what the next row is expected to take

    def create_snapshot(self, weights: dict[str, Any]) -> nn.Module:
        network = copy.deepcopy(self.network_template)
        network.load_state_dict(weights)
        return network

    def create_budget(self, steps: int) -> Budget:
        if self.evaluator.is_inexpensive:
            return Budget(used_steps=self.used_steps)
        return Budget(steps, self.config.steps, self.used_steps)

    def run_row(self, q: QFunction, budget: Budget) -> list[Episode]:
        counts = [self.config.row_episodes]
        episodes = self.evaluator.run_episodes(q, [ROW_STREAM], counts, budget.available_steps)
        return budget.charge_episodes(episodes)

    def evaluate(self, network: nn.Module, steps: int, make_q: MakeQ) -> Score:
        """Return the row of `network`, which is empty if it does not fit the budget."""
        budget = self.create_budget(steps)
        best = self.best
        needs_comparison = best and best.row_rank is None  # which takes 2.5 rows' steps more
        required_steps = self.row_steps * (4 if needs_comparison else 1)
        reserved_steps = self.row_steps if steps < self.config.steps else 0  # for the last row
        if min(budget.available_steps, budget.remaining_steps - reserved_steps) < required_steps:
            return Score()
        row = self.run_row(make_q(network), budget)
        score = compute_score(row)
        rank = compute_rank(row, self.config.row_episodes)
        candidate = BestModel(network, score, rank, is_final=bool(best and best.is_final))
        final_episodes = run_solved_test(self.evaluator, make_q(network), row, budget)
        if final_episodes:
            best = candidate._replace(score=compute_score(final_episodes), is_final=True)
        elif best is None or self.should_replace(best, network, row, budget, make_q):
            best = candidate
        self.set_best(best)
        self.is_solved = bool(final_episodes)
        self.used_steps = budget.used_steps
        # After an incomplete row, wait until the budget allows one of twice its steps.
        is_complete = len(row) == self.config.row_episodes and not score.cut
        self.row_steps = count_steps(row) * (1 if is_complete else 2)
        return score

    def should_replace(
        self, best: BestModel, network: nn.Module, row: list[Episode], budget: Budget, make_q: MakeQ
    ) -> bool:
        """Compare the rows, and for a final model also a larger sample if the budget has room."""
        rank = compute_rank(row, self.config.row_episodes)
        if best.row_rank is not None and rank < best.row_rank:
            return False
        if not best.is_final:
            return True
        policies = make_q(network), make_q(best.network)
        is_better = self.compare_policies(policies, count_steps(row), budget)
        return best.row_rank is not None if is_better is None else is_better

    def compare_policies(
        self, policies: tuple[QFunction, QFunction], row_steps: int, budget: Budget
    ) -> bool | None:
        """Return whether the first is at least as good, on as many episodes as the budget allows.

        Return None if those are fewer than a row's.
        """
        max_steps = budget.available_steps / 2
        row_count = self.config.row_episodes
        affordable_count = 0.8 * max_steps * row_count / max(1, row_steps)  # lengths vary
        if affordable_count < row_count:
            return None
        count = int(min(affordable_count, max(row_count, self.config.eval_episodes)))
        ranks = []
        for q in policies:
            episodes = self.evaluator.run_episodes(q, [SELECTION_STREAM], [count], max_steps)
            ranks.append(compute_rank(budget.charge_episodes(episodes), count))
        return ranks[0] >= ranks[1]

    def finalize(self, latest: nn.Module, steps: int, make_q: MakeQ) -> BestModel:
        """Return the better of the `latest` weights and the best, whose row is a small sample."""
        best = self.best or BestModel(latest)
        if not has_same_weights(latest, best.network):
            policies = make_q(latest), make_q(best.network)
            if self.compare_policies(policies, self.row_steps, self.create_budget(steps)):
                return BestModel(latest)
        return best._replace(is_final=True)

    def set_best(self, model: BestModel) -> None:
        if model is not self.best:
            self.best = model._replace(version=self.best.version + 1 if self.best else 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": convert_to_dict(self.best) if self.best else None,
            "is_solved": self.is_solved,
            "used_steps": self.used_steps,
            "row_steps": self.row_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_solved = state["is_solved"]
        self.used_steps = state["used_steps"]
        self.row_steps = state["row_steps"]
        self.restore_best(state["best"])

    def restore_best(self, saved: dict[str, Any] | None) -> None:
        """Make a result of `convert_to_dict` the best model, unless the current one is newer."""
        if saved and (not self.best or saved["version"] >= self.best.version):
            network = self.create_snapshot(saved["weights"])
            fields = {name: saved[name] for name in ("row_rank", "is_final", "version")}
            self.best = BestModel(network, Score(**saved["score"]), **fields)


def convert_to_dict(model: BestModel) -> dict[str, Any]:
    fields = model._asdict() | {"score": model.score._asdict()}
    del fields["network"]
    return fields | {"weights": model.network.state_dict()}


def has_same_weights(first: nn.Module, second: nn.Module) -> bool:
    return all(map(torch.equal, first.parameters(), second.parameters(), strict=True))
