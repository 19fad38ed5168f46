"""PQN (Gallici and others, 2024) from rejax, which trains on gymnax's JAX rewrite of a task."""

import time
from collections.abc import Sequence
from typing import Any

import jax
from peer_timing import IntervalTimer, pad_batches
from rejax import PQN
from study import Result

import ddqn_lab as lab
from ddqn_lab.envs.factory import EnvFactory

# From rejax's configs/gymnax, which has the same values for CartPole, Acrobot and MountainCar.
SETTINGS: dict[str, Any] = dict(
    num_envs=16, num_steps=128, num_minibatches=16, num_epochs=5, learning_rate=0.0003,
    max_grad_norm=10, gamma=0.99, td_lambda=0.9, eps_start=1, eps_end=0.05,
    exploration_fraction=0.5, total_timesteps=524_288,
)  # fmt: skip
ITERATION_STEPS = SETTINGS["num_envs"] * SETTINGS["num_steps"]


def measure_time_to_solve(config: lab.Config, intervals: Sequence[int]) -> dict[int, Result]:
    """Return a result per interval, each of which is a multiple of `ITERATION_STEPS`."""
    with EnvFactory(config, None) as factory:
        timer = IntervalTimer(factory, intervals)
        start = time.perf_counter()
        algorithm = PQN.create(env=config.env, **SETTINGS)
        state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(config.seed))
        train_iteration = jax.jit(algorithm.train_iteration).lower(state).compile()
        compilation_seconds = time.perf_counter() - start

        forward = jax.jit(algorithm.agent.apply)
        q = pad_batches(lambda inputs: forward(state.q_ts.params, inputs))
        timer.compile_evaluation(q)
        for steps in range(ITERATION_STEPS, algorithm.total_timesteps + 1, ITERATION_STEPS):
            state = jax.block_until_ready(train_iteration(state))
            if not timer.record_steps(q, steps):
                break
    return {
        interval: result | dict(compiling=compilation_seconds)
        for interval, result in timer.finalize(steps).items()
    }
