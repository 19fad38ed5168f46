"""Benchmarks: time to a solved agent, steps per second at equal work, and memory.

They need Linux, and an otherwise idle machine.
"""

import resource
import time
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import gymnasium as gym
import numpy as np
import peers
import study
from study import (
    format_median_and_range,
    publish_table,
    run_with_cpu_affinity,
)
from time_to_solve import solve

import ddqn
import ddqn_lab as lab
from ddqn_lab.runtime import configure_torch
from ddqn_lab.training.savers import CheckpointSaver

EQUAL_WORK_STEPS = 12_000  # about as many as `ddqn.py --double` needs on CartPole
ROUND_COUNT = 10
EQUAL_WORK_AGENTS: dict[str, dict[str, Any]] = {
    "`ddqn.py --double`": dict(double=True),
    "Stable-Baselines3": {},
    "`ddqn.py`": {},
    "Stable-Baselines3, 2 threads": dict(threads=2),
    "Stable-Baselines3, our weight decay": {},
}


# Equal work


def time_ddqn(config: ddqn.Config) -> float:
    agent, collector = ddqn.initialize_training(config)
    start = time.perf_counter()
    for _ in ddqn.learn(config, agent, collector):
        pass
    return time.perf_counter() - start


def time_sb3(config: lab.Config, weight_decay: float) -> float:
    """With ε held at the mean of time_ddqn, since it saves a forward pass whenever it explores."""
    epsilon = fmean(ddqn.epsilon_at(step, config) for step in range(config.steps))
    model = peers.build_matched_sb3(replace(config, epsilon_end=epsilon), weight_decay)
    start = time.perf_counter()
    model.learn(config.steps)
    return time.perf_counter() - start


def measure_equal_work_rate(agent: str, config: lab.Config) -> float:
    with configure_torch(config):
        if "ddqn.py" in agent:
            return config.steps / time_ddqn(config)
        return config.steps / time_sb3(config, 1e-14 if "decay" in agent else 0)


def equal() -> None:
    rates: dict[str, list[float]] = {agent: [] for agent in EQUAL_WORK_AGENTS}
    for seed in range(ROUND_COUNT):
        for agent, settings in EQUAL_WORK_AGENTS.items():  # alternating, as the machine drifts
            config = lab.Config(seed=seed, steps=EQUAL_WORK_STEPS, **settings)
            measure = partial(run_with_cpu_affinity, measure_equal_work_rate, agent, config)
            path = Path("build", "equal", f"{list(rates).index(agent)}-{seed}.json")
            rates[agent].append(study.load_or_compute(path, measure))
    rows = []
    for agent, agent_rates in rates.items():
        ratios = np.divide(agent_rates, rates["Stable-Baselines3"])
        rows.append(
            [agent, format_median_and_range(agent_rates, 0), format_median_and_range(ratios, 2)]
        )
    publish_table("equal", ["Agent", "Steps per second", "Ratio within a round"], rows)


# Memory


def make_image_env() -> Any:
    """Return CartPole with a stack of 4 random frames in place of its observation."""
    rng = np.random.default_rng(0)
    space = gym.spaces.Box(0, 255, (84, 84), np.uint8)

    def draw_frame(_: object) -> np.ndarray:
        return rng.integers(256, size=space.shape, dtype=np.uint8)

    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), draw_frame, space)
    return gym.wrappers.FrameStackObservation(env, 4)


def fill_buffer(make_env: Any, transition_count: int, **arguments: Any) -> None:
    """Take random actions until the buffer has wrapped. Episodes last about 20 steps."""
    config = lab.Config(
        steps=transition_count * 5 // 4, buffer_size=transition_count, epsilon_end=1, hidden=(16,),
        collect_steps=200, eval_every=10**9, eval_episodes=1, checkpoint_seconds=10**9,
    )  # fmt: skip
    lab.train(config, make_env, **arguments)


def get_peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_peak_bytes(make_env: Any, transition_count: int) -> int:
    fill_buffer(make_env, transition_count)
    return get_peak_bytes()


def memory() -> None:
    cases = {
        "4 floats": (None, 16, 50_000, 450_000),
        "84×84×4 pixels": (make_image_env, 28_224, 20_000, 140_000),
    }
    rows = []
    for name, (make_env, observation_bytes, *counts) in cases.items():
        low, high = (study.run_in_new_process(measure_peak_bytes, make_env, n) for n in counts)
        transition_bytes = (high - low) / (counts[1] - counts[0])
        rows.append([name, f"{observation_bytes:,}", f"{transition_bytes:,.0f}"])
    publish_table("memory", ["Observation", "Its bytes", "Bytes per transition"], rows)


class CheckpointTimer(lab.Callback):
    """Writes five checkpoints at the run's only evaluation, when the buffer is full."""

    def on_evaluation(self, metrics: dict[str, float]) -> None:
        (saver,) = (item for item in self.trainer.callbacks if isinstance(item, CheckpointSaver))
        previous_peak = get_peak_bytes()
        self.seconds = timeit.repeat(saver.save_checkpoint, number=1, repeat=5)
        self.added_bytes = get_peak_bytes() - previous_peak


def time_checkpoints(directory: Path) -> list[str]:
    timer = CheckpointTimer()
    fill_buffer(make_image_env, 140_000, out=directory, callbacks=[timer])
    return [
        f"{(directory / 'checkpoint.pt').stat().st_size / 1e9:.2f} GB",
        format_median_and_range(timer.seconds),
        f"{median(timer.seconds) / lab.Config.checkpoint_seconds:.1%}",
        f"{timer.added_bytes / 1e6:.0f} MB",
    ]


def checkpoint() -> None:
    row = study.run_in_new_process(time_checkpoints, study.clear_directory("checkpoint"))
    publish_table(
        "checkpoint", ["File", "Seconds", "Fraction of 300 s", "Added peak memory"], [row]
    )


if __name__ == "__main__":
    study.main(solve, equal, memory, checkpoint)
