"""Timing another library's agent under the lab's solved criterion."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from study import Result

from ddqn_lab.envs.checks import QFunction
from ddqn_lab.envs.factory import EnvFactory
from ddqn_lab.envs.spaces import ObservationEncoder, Observations
from ddqn_lab.evaluation.criterion import Budget, run_solved_test
from ddqn_lab.evaluation.episodes import Evaluator
from ddqn_lab.runtime import ROW_STREAM

PADDED_SIZES = 10, 25, 100  # the batch sizes for which JAX compiles the evaluation


class IntervalTimer:
    """Times one run as if it were evaluated at each of these intervals alone.

    Evaluation does not change what is learned. So an interval's time is that of training plus
    that of its own evaluations, and training continues until every interval has solved the task.
    """

    def __init__(self, factory: EnvFactory, intervals: Sequence[int]) -> None:
        self.start = time.perf_counter()  # advanced by the duration of each evaluation
        self.evaluator = Evaluator(factory, validate=lambda _: None)
        self.budget = Budget()  # unlimited, as on all of Gymnasium's tasks
        self.results: dict[int, Result] = {
            interval: dict(solved=False, evaluating=0.0) for interval in intervals
        }

    def compile_evaluation(self, q: QFunction) -> None:
        """Compile `q` outside the timing. Only the shared criterion needs several batch sizes."""
        compilation_start = time.perf_counter()
        encoder = ObservationEncoder(self.evaluator.instance.env.observation_space)
        for size in PADDED_SIZES:
            q(encoder.stack_rows([encoder.encode(encoder.space.sample())] * size))
        self.start += time.perf_counter() - compilation_start

    def get_unsolved_intervals(self) -> list[int]:
        return [interval for interval, result in self.results.items() if not result["solved"]]

    def record_steps(self, q: QFunction, steps: int) -> bool:
        """Evaluate `q` if an interval is due, and return whether training must continue."""
        due = [interval for interval in self.get_unsolved_intervals() if steps % interval == 0]
        if not due:
            return True
        evaluation_start = time.perf_counter()
        row_counts = [self.evaluator.config.row_episodes]
        row = self.evaluator.run_episodes(q, [ROW_STREAM], row_counts)
        solved = bool(run_solved_test(self.evaluator, q, row, self.budget))
        seconds = time.perf_counter() - evaluation_start
        self.start += seconds
        for interval in due:
            self.results[interval]["evaluating"] += seconds
            self.update_result(interval, steps, solved)
        return bool(self.get_unsolved_intervals())

    def update_result(self, interval: int, steps: int, solved: bool) -> None:
        result = self.results[interval]
        seconds = time.perf_counter() - self.start + result["evaluating"]
        result.update(solved=solved, steps=steps, seconds=seconds)

    def finalize(self, steps: int) -> dict[int, Result]:
        """Return a result per interval. An unsolved one counts the time of the whole run."""
        for interval in self.get_unsolved_intervals():
            self.update_result(interval, steps, solved=False)
        return self.results


def pad_batches(forward: Callable[[np.ndarray], Any]) -> QFunction:
    """Give a JAX network few batch sizes, or it would compile again whenever an episode ends."""

    def compute_values(observations: Observations) -> np.ndarray:
        inputs = observations.convert_to_inputs("cpu")
        size = next(size for size in PADDED_SIZES if size >= len(inputs))
        padded = np.zeros((size, *inputs.shape[1:]), np.float32)
        padded[: len(inputs)] = inputs.numpy()
        return np.asarray(forward(padded))[: len(inputs)]

    return compute_values
