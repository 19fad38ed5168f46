"""Creating and validating a vector environment, and deriving a single instance from one."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from ddqn_lab.config import Config
from ddqn_lab.envs.factory import EnvFactory, build_make_kwargs, validate_wrappers
from ddqn_lab.envs.instance import Env, EnvInstance
from ddqn_lab.envs.native import NativeBatch, get_autoreset_mode, get_instance_info
from ddqn_lab.envs.spaces import ObservationEncoder, iterate_values
from ddqn_lab.errors import InputError

type MakeVectorEnv = Callable[[int], VectorEnv[Any, Any, Any]]  # from num_envs


def open_native_batch(
    factory: EnvFactory, template: EnvInstance, count: int, make_vector_env: MakeVectorEnv | None
) -> NativeBatch:
    """Return `count` instances of the task of `template`, which `factory` will close."""
    make_registered = partial(make_registered_vector_env, factory.config, template)
    env = create_vector_env(make_vector_env or make_registered, count)
    factory.callback(close_vector_env, env)
    validate_spaces(env, template)
    for make_env in getattr(env.unwrapped, "env_fns", [])[:1]:  # as Gymnasium's own classes have
        inner_env = factory.enter_context(make_env())
        validate_wrappers(inner_env)
        if get_autoreset_mode(env) is AutoresetMode.SAME_STEP:
            check_observations_are_copied(inner_env)
    return NativeBatch(env, template)


def validate_spaces(env: Any, template: EnvInstance) -> None:
    spaces = env.single_observation_space, env.single_action_space
    expected = template.env.observation_space, template.env.action_space
    first, second = ObservationEncoder(spaces[0]), ObservationEncoder(expected[0])
    if (
        first.layout != second.layout
        or not np.allclose([first.box.low, first.box.high], [second.box.low, second.box.high])
        or spaces[1] != expected[1]
    ):
        raise InputError(
            f"the vector environment must have the spaces of {template.env}, which evaluation "
            f"uses: {expected}; got {spaces}"
        )


def create_vector_env(make_vector_env: MakeVectorEnv, num_envs: int) -> Any:
    env = make_vector_env(num_envs)
    # With a `batch_size`, an environment may return fewer instances per step than it has.
    if not isinstance(env, VectorEnv) or getattr(env, "batch_size", env.num_envs) != num_envs:
        raise InputError(
            f"make_vector_env must return a gymnasium VectorEnv that steps all num_envs={num_envs} "
            f"instances at once, got {env}"
        )
    validate_wrappers(env)
    return env


def make_registered_vector_env(config: Config, template: EnvInstance, num_envs: int) -> Any:
    spec: Any = template.env.unwrapped.spec
    if not gym.spec(spec.id).vector_entry_point:
        raise InputError(f"env={config.env} has no vector_entry_point; use sync or async")
    return gym.make_vec(spec.id, num_envs, "vector_entry_point", **build_make_kwargs(config))


def close_vector_env(env: Any) -> None:
    """After Ctrl-C or a worker's death, `AsyncVectorEnv.close` raises, and leaves the workers."""
    try:
        with suppress(EOFError, ConnectionError):
            env.close()
    finally:
        for process in getattr(env.unwrapped, "processes", ()):
            process.kill()
            process.join()
        env.unwrapped.closed = True


def check_observations_are_copied(env: Env) -> None:
    """In SameStep mode, Gymnasium resets an instance before it copies the final observation."""
    first, second = (env.reset(seed=seed)[0] for seed in range(2))
    leaves = (iterate_values(env.observation_space, item) for item in (first, second))
    is_same_dict = first is second and isinstance(first, dict)
    if is_same_dict or any(map(np.shares_memory, *leaves, strict=True)):
        raise InputError(
            f"{env} reuses its observation, so autoreset_mode=SameStep would lose the final one; "
            "return a copy, or use NextStep"
        )


def make_single_instance_env(make_vector_env: MakeVectorEnv) -> SingleInstanceEnv:
    return SingleInstanceEnv(create_vector_env(make_vector_env, 1))


class SingleInstanceEnv(gym.Env[Any, Any]):
    """A vector environment of one instance as an ordinary environment, for evaluation."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.autoreset_mode = get_autoreset_mode(env)
        self.has_ended = False

    def extract_observation(self, observations: Any) -> Any:
        return copy.deepcopy(next(iterate(self.env.observation_space, observations)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        is_autoreset = self.has_ended and self.autoreset_mode is not AutoresetMode.DISABLED
        if is_autoreset and self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self.observations, *_ = self.env.step(self.env.action_space.sample())  # only resets
        if not is_autoreset or seed is not None:  # a second reset would skip an episode
            self.observations, _ = self.env.reset(seed=seed, options=options)
        self.has_ended = False
        return self.extract_observation(self.observations), {}

    def step(self, action: Any) -> Any:
        self.observations, rewards, terminated, truncated, info = self.env.step(np.array([action]))
        self.has_ended = bool(terminated[0] or truncated[0])
        observation = self.extract_observation(self.observations)
        info = get_instance_info(info, 0)
        if self.has_ended and self.autoreset_mode is AutoresetMode.SAME_STEP:
            observation = info["final_obs"]
            info = info.get("final_info", {})
        return observation, rewards[0], bool(terminated[0]), bool(truncated[0]), info

    def close(self) -> None:
        close_vector_env(self.env)
