"""Timing another library's agent under the lab's solved criterion."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from study import Result
from torch import Tensor

from ddqn_lab.envs import EnvFactory
from ddqn_lab.networks import NetworkMetadata, QFunction
from ddqn_lab.runs import create_criterion

PADDED_SIZES = 10, 25, 100  # the batch sizes for which JAX compiles the evaluation


class IntervalTimer:
    """Times one run as if it were evaluated at each of these intervals alone.

    Evaluation does not change what is learned. So an interval's time is that of training plus
    that of its own evaluations, and training continues until every interval has solved the task.
    """

    def __init__(self, factory: EnvFactory, intervals: Sequence[int]) -> None:
        self.start = time.perf_counter()  # advanced by the duration of each evaluation
        self.criterion = create_criterion(factory, NetworkMetadata())
        self.results: dict[int, Result] = {
            interval: dict(solved=False, evaluating=0.0) for interval in intervals
        }

    def compile_evaluation(self, q: QFunction) -> None:
        """Compile `q` outside the timing. Only the shared criterion needs several batch sizes."""
        compilation_start = time.perf_counter()
        shape: Any = self.criterion.evaluator.env.unwrapped.observation_space.shape
        for size in PADDED_SIZES:
            q(torch.zeros(size, *shape))
        self.start += time.perf_counter() - compilation_start

    def get_unsolved_intervals(self) -> list[int]:
        return [interval for interval, result in self.results.items() if not result["solved"]]

    def record_steps(self, q: QFunction, steps: int) -> bool:
        """Evaluate `q` if an interval is due, and return whether training must continue."""
        due = [interval for interval in self.get_unsolved_intervals() if steps % interval == 0]
        if not due:
            return True
        evaluation_start = time.perf_counter()
        _, solved = self.criterion.evaluate(q, steps)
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

    def compute_values(inputs: Tensor) -> np.ndarray:
        size = next(size for size in PADDED_SIZES if size >= len(inputs))
        padded = np.zeros((size, *inputs.shape[1:]), np.float32)
        padded[: len(inputs)] = inputs.numpy()
        return np.asarray(forward(padded))[: len(inputs)]

    return compute_values
