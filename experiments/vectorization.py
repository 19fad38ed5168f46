"""Steps per second with `--vectorization-mode async`, for simulators that wait or compute.

It needs an otherwise idle machine.
"""

import time
from collections.abc import Callable, Generator
from functools import partial
from statistics import median
from typing import Any

import gymnasium as gym
import study
from study import format_median_and_range, make_fast_config, publish_table

import ddqn_lab as lab

STEP_SECONDS = 0.01
PAIR_COUNT = 5
FIRST_TIMED_STEP = 480  # after the warmup, so every timed iteration has an update
LAST_TIMED_STEP = 960


def wait() -> None:
    time.sleep(STEP_SECONDS)


def compute() -> None:
    end = time.thread_time() + STEP_SECONDS  # time without a core does not count
    while time.thread_time() < end:
        pass


class SlowCartPole(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, simulate: Callable[[], None]) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.simulate = simulate

    def step(self, action: Any) -> Any:
        self.simulate()
        return super().step(action)


def measure_rate(simulate: Callable[[], None], mode: str) -> float:
    times = {}

    def run_timed_loop(config: lab.Config, agent: Any, collector: Any) -> Generator[float]:
        for loss in lab.learn(config, agent, collector):
            times[collector.steps] = time.perf_counter()
            yield loss

    settings = dict(steps=LAST_TIMED_STEP + 16, eval_episodes=1, max_episode_steps=50)
    config = make_fast_config(vectorization_mode=mode, **settings)
    lab.train(config, partial(SlowCartPole, simulate), loop=run_timed_loop)
    return (LAST_TIMED_STEP - FIRST_TIMED_STEP) / (times[LAST_TIMED_STEP] - times[FIRST_TIMED_STEP])


def workers() -> None:
    rows = []
    for name, simulate in {"Waits 10 ms": wait, "Computes for 10 ms": compute}.items():
        pairs = [
            (measure_rate(simulate, "sync"), measure_rate(simulate, "async"))
            for _ in range(PAIR_COUNT)
        ]
        rates = (f"{median(column):,.0f}" for column in zip(*pairs, strict=True))
        speedups = (async_rate / sync_rate for sync_rate, async_rate in pairs)
        rows.append([name, *rates, format_median_and_range(speedups, digits=2)])
    publish_table("workers", ["A step", "sync", "async", "Speedup"], rows)


if __name__ == "__main__":
    study.main(workers)
