"""The benchmark of the time to a solved agent: `--preset fast` against three other libraries."""

import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import peers
import study
from gymnasium.envs.registration import load_env_creator
from study import Result, compute_median, load_or_compute, make_fast_config, run_with_cpu_affinity

import ddqn_lab as lab

OUTPUT_DIRECTORY = Path("build", "bench")
AGENTS = {"ddqn": "ddqn", "pqn": "PQN", "sbx": "SBX", "sb3": "Stable-Baselines3"}
SEED_COUNTS = {  # fewer where a run takes minutes
    "CartPole-v1": dict(ddqn=20, pqn=20, sbx=20, sb3=10),
    "Acrobot-v1": dict(ddqn=20, pqn=20, sbx=20, sb3=3),
    "MountainCar-v0": dict(ddqn=20, pqn=20, sbx=20, sb3=3),
    "LunarLander-v3": dict(ddqn=20, sbx=10, sb3=3),  # gymnax lacks it
}
IMPORTS = {  # torch imports _dynamo when the first optimizer is created
    "ddqn": ["torch._dynamo"],
    "pqn": ["rejax"],
    "sbx": ["sbx"],
    "sb3": ["stable_baselines3", "torch._dynamo"],
}
INTERVALS = 256, 512, 1024, 2048, 4096  # steps between a peer's evaluations
PQN_INTERVALS = 4096, 8192, 16_384, 32_768, 65_536
type SeedResults = list[dict[str, Result]]  # by seed, then by evaluation interval


class Stopwatch:
    """Sums the durations of calls."""

    seconds = 0.0

    def wrap_function(self, function: Any) -> Any:
        def call_timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return call_timed


def time_ddqn(config: lab.Config) -> Result:
    pauses = []  # `train` evaluates between the iterations of its loop

    def run_timed_loop(*arguments: Any) -> Generator[float]:
        for loss in lab.learn(*arguments):
            start = time.perf_counter()
            try:
                yield loss
            finally:  # the last pause ends with the run
                pauses.append(time.perf_counter() - start)

    stopwatch = Stopwatch()
    spec = gym.spec(config.env)
    with ExitStack() as stack:
        for entry_point in filter(None, [spec.entry_point, spec.vector_entry_point]):
            cls: Any = load_env_creator(str(entry_point))
            stack.enter_context(mock.patch.object(cls, "step", stopwatch.wrap_function(cls.step)))
        start = time.perf_counter()
        run = lab.train(config, loop=run_timed_loop)
        seconds = time.perf_counter() - start
    result = dict(solved=run.solved, steps=run.steps, seconds=seconds)
    return result | dict(evaluating=sum(pauses), stepping=stopwatch.seconds)


def measure_time_to_solve(agent: str, config: lab.Config) -> dict[int, Result]:
    """Return a result per evaluation interval: the preset's for ddqn, several for a peer."""
    for module in IMPORTS[agent]:
        importlib.import_module(module)
    if agent == "ddqn":
        return {config.eval_every: time_ddqn(config)}
    if agent == "pqn":
        import pqn  # not at the top, which would load JAX into every agent's process

        return pqn.measure_time_to_solve(config, PQN_INTERVALS)
    return peers.measure_time_to_solve(agent, config, INTERVALS)


def time_python(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def time_imports(agent: str) -> float:
    return median(time_python("-c", f"import {', '.join(IMPORTS[agent])}") for _ in range(5))


def time_command(task: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = "--preset", "fast", "--env", task, "--seed", str(seed), "--out", out
        return time_python("-m", "ddqn_lab", *flags)


def time_training(peer: str, config: lab.Config) -> float:
    """Return the seconds of a run without evaluations, whose cost varies."""
    interval = 10**9
    if peer == "pqn":
        import pqn

        results = pqn.measure_time_to_solve(config, [interval])
    else:
        results = peers.measure_time_to_solve(peer, config, [interval], steps=4000)
    return float(results[interval]["seconds"])


def select_thread_count(agent: str) -> int:
    """ddqn keeps its default. A peer gets whichever is faster."""
    if agent == "ddqn":
        return lab.Config.threads
    seconds = {1: 0.0, 2: 0.0}
    for threads in 1, 2, 1, 2:
        config = make_fast_config(env="Acrobot-v1", threads=threads)
        seconds[threads] += run_with_cpu_affinity(time_training, agent, config)
    return min(seconds, key=seconds.__getitem__)


def load_or_measure(name: str, function: Any, *arguments: object) -> Any:
    return load_or_compute(OUTPUT_DIRECTORY / f"{name}.json", partial(function, *arguments))


def measure_seed(task: str, agent: str, seed: int) -> dict[str, Result]:
    threads = load_or_measure(f"threads-{agent}", select_thread_count, agent)
    config = make_fast_config(env=task, seed=seed, threads=threads)
    name = f"{task}-{agent}-{seed}"
    results: dict[str, Result] = load_or_measure(
        name, run_with_cpu_affinity, measure_time_to_solve, agent, config
    )
    for result in results.values():
        result["unevaluated"] = result["seconds"] - result["evaluating"]
        result["training"] = result["unevaluated"] - result.get("compiling", 0)
        if agent == "ddqn":
            result["command"] = load_or_measure(f"{name}-command", time_command, task, seed)
        else:
            import_seconds = load_or_measure(f"imports-{agent}", time_imports, agent)
            result["command"] = import_seconds + result["seconds"]
    return results


def select_best_interval(results: SeedResults, key: str = "seconds") -> tuple[int, list[Result]]:
    """Return the interval with the lowest median of `key`, and its result on each seed."""
    runs = {int(interval): [seed[interval] for seed in results] for interval in results[0]}
    return min(runs.items(), key=lambda item: compute_median(item[1], key))


def benchmark_task(task: str) -> dict[str, SeedResults]:
    results: dict[str, SeedResults] = {agent: [] for agent in SEED_COUNTS[task]}
    for seed in range(max(SEED_COUNTS[task].values())):
        for agent, seed_count in SEED_COUNTS[task].items():
            if seed < seed_count:  # alternating, so that machine noise affects all agents
                results[agent].append(measure_seed(task, agent, seed))
    return results


def format_speedup(ddqn_runs: list[Result], peer_runs: list[Result]) -> str:
    """The ratio of the median times, and its 90% bootstrap interval over seeds."""
    rng = np.random.default_rng(0)

    def resample_medians(runs: list[Result]) -> Any:
        seconds = [run["seconds"] for run in runs]
        return np.median(rng.choice(seconds, (10_000, len(runs))), axis=1)

    low, high = np.quantile(resample_medians(peer_runs) / resample_medians(ddqn_runs), [0.05, 0.95])
    speedup = compute_median(peer_runs, "seconds") / compute_median(ddqn_runs, "seconds")
    return f"{speedup:.1f}× ({low:.1f} to {high:.1f})"


def format_row(task: str, agent: str, results: dict[str, SeedResults]) -> list[str]:
    _, ddqn_runs = select_best_interval(results["ddqn"])
    interval, runs = select_best_interval(results[agent])
    return [
        task,
        AGENTS[agent],
        f"{interval:,}",
        study.format_solved_count(runs),
        study.format_median_steps(runs),
        study.format_median_and_range(run["seconds"] for run in runs),
        "" if agent == "ddqn" else format_speedup(ddqn_runs, runs),
        f"{compute_median(runs, 'command'):.1f}",
    ]


def format_phases(task: str, agent: str, results: dict[str, SeedResults]) -> list[str]:
    _, runs = select_best_interval(results[agent])
    keys = "compiling", "training", "evaluating", "stepping"
    seconds = [f"{compute_median(runs, key):.1f}" if key in runs[0] else "" for key in keys]
    _, ddqn_runs = select_best_interval(results["ddqn"])
    _, unevaluated_runs = select_best_interval(results[agent], "unevaluated")
    speedup = compute_median(unevaluated_runs, "unevaluated") / compute_median(ddqn_runs, "seconds")
    return [task, AGENTS[agent], *seconds, "" if agent == "ddqn" else f"{speedup:.1f}×"]


def solve() -> None:
    """Publish each task when it is finished. An interrupted run resumes."""
    header = "Task", "Agent", "Interval", "Solved", "Steps", "Seconds", "Speedup", "Command"
    phases = "Compiling", "Training", "Evaluating", "Of both, in `env.step`"
    rows = []
    phase_rows = []
    for task in SEED_COUNTS:
        results = benchmark_task(task)
        rows += [format_row(task, agent, results) for agent in results]
        phase_rows += [format_phases(task, agent, results) for agent in results]
        study.publish_table("solve", header, rows)
        study.publish_table("phases", ["Task", "Agent", *phases, "Least speedup"], phase_rows)
