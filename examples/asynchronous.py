"""Asynchronous parallel Q-learning: processes update shared weights, and never wait for each other.

Each worker runs ddqn's loop with its own environments, buffer and optimizer. The parent only
evaluates. The operating system's scheduler orders the updates, so a seed does not repeat a run.
"""

import math
import os
import signal
import sys
import time
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from multiprocessing import parent_process
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.spawn import start_processes

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import ddqn_lab as lab
from ddqn_lab.envs.factory import EnvFactory
from ddqn_lab.envs.sync import SyncBatch
from ddqn_lab.learning.replay import check_replay_memory
from ddqn_lab.runtime import TRAINING_STREAM, configure_torch, derive_seed, seed_global_generators

# The columns of `worker_stats`, which has a row per worker. RETURN_SUM is over EPISODES episodes.
STEPS, UPDATES, LOSS, MAX_ABS_REWARD, RETURN_SUM, EPISODES, DIVERGED = range(7)


def exit_with_parent() -> None:
    parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def run_worker(rank: int, config: lab.Config, networks: list[Any], worker_stats: Tensor) -> None:
    Thread(target=exit_with_parent, daemon=True).start()
    stats = worker_stats.numpy()[rank]
    worker_count = len(worker_stats)
    config = replace(
        config,
        steps=len(range(rank, config.steps, worker_count)),
        epsilon_steps=config.epsilon_steps // worker_count,
    )
    with configure_torch(config), EnvFactory(config, None) as factory:
        seed_global_generators(derive_seed(config.seed, TRAINING_STREAM, rank))
        rng = np.random.default_rng([config.seed, 3, rank])
        online, target = networks  # the weights are shared; gradients and optimizer state are not
        agent: Any = lab.Agent(config, lambda: online, rng)
        agent.set_target(target)
        envs = SyncBatch([factory.create_instance() for _ in range(config.num_envs)])
        collector = lab.Collector(config, envs, rng)
        try:
            for loss in lab.learn(config, agent, collector):
                returns, _ = collector.pop_episodes()
                stats[[RETURN_SUM, EPISODES]] += sum(returns), len(returns)
                stats[[UPDATES, LOSS]] = agent.updates, loss
                stats[MAX_ABS_REWARD] = collector.max_abs_reward
                stats[STEPS] = collector.steps  # last, because the parent stops on it
        except lab.DivergenceError:
            stats[DIVERGED] = 1


def supervise_workers(
    worker_count: int, agent: lab.Agent, collector: lab.Collector
) -> Generator[float]:
    """Start the workers, and copy their progress to `agent` and `collector`. Closing kills them."""
    config = agent.config
    networks = [agent.online.share_memory(), agent.target.share_memory()]
    worker_stats = torch.zeros(worker_count, DIVERGED + 1, dtype=torch.float64).share_memory_()
    worker_stats[:, LOSS] = math.nan
    # Workers inherit SIG_IGN, so that only the parent handles a terminal's Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    arguments = config, networks, worker_stats
    process_context: Any = start_processes(run_worker, arguments, worker_count, join=False)
    signal.signal(signal.SIGINT, handler)
    try:
        reported_totals = worker_stats.numpy().sum(axis=0)
        while collector.steps < config.steps:
            process_context.join(timeout=0, grace_period=0)  # raises a dead worker's error
            time.sleep(0.01)
            totals = worker_stats.numpy().sum(axis=0)
            if totals[DIVERGED]:
                raise lab.DivergenceError("a worker's loss or Q-values are not finite")
            collector.steps = int(totals[STEPS])
            collector.max_abs_reward = worker_stats[:, MAX_ABS_REWARD].max().item()
            agent.updates = int(totals[UPDATES])
            new = totals - reported_totals
            if new[EPISODES]:
                collector.returns += [new[RETURN_SUM] / new[EPISODES]] * int(new[EPISODES])
                reported_totals = totals
            yield worker_stats[:, LOSS].nanmean().item()
    finally:
        for process in process_context.processes:
            process.kill()
            process.join()


def learn(
    worker_count: int, config: lab.Config, agent: lab.Agent, collector: lab.Collector
) -> Generator[float]:
    """Replace `lab.learn`. This is not a generator itself, so it validates before a run starts."""
    if not 1 <= worker_count <= config.steps:
        raise lab.InputError(f"workers must be in [1, steps={config.steps}], got {worker_count}")
    if config.twin:
        raise lab.InputError("workers cannot swap roles without waiting, got twin=True")
    if config.device != "cpu":
        raise lab.InputError(f"workers share weights in main memory, got device={config.device}")
    if collector.envs.is_concurrent:
        raise lab.InputError(f"drop vectorization_mode={config.vectorization_mode}; use --workers")
    if collector.steps:
        raise lab.InputError("workers cannot resume: a checkpoint lacks their buffers")
    state_bytes = sum(array[0].nbytes for array in collector.observations.arrays)
    check_replay_memory(config, worker_count, state_bytes)
    return supervise_workers(worker_count, agent, collector)


if __name__ == "__main__":
    parser = lab.make_parser()
    parser.add_argument("--workers", type=int, default=2, metavar="N", help="processes (2)")
    flags = vars(parser.parse_args())
    lab.main(flags, dict(checkpoint_seconds=0), loop=partial(learn, flags.pop("workers")))
