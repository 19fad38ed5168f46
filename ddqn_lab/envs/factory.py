"""Creating environment instances, and recognizing the task that they are."""

import copy
import importlib
import inspect
import math
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.utils.env_checker import data_equivalence

from ddqn_lab.config import Config
from ddqn_lab.envs.instance import Env, EnvInstance, iterate_wrappers
from ddqn_lab.envs.masks import ActionMaskWrapper
from ddqn_lab.envs.spaces import MakeEncoder, ObservationEncoder
from ddqn_lab.errors import InputError

type MakeEnv = Callable[[], Env]
MAX_SEPARATE_INSTANCES = 10_000
BOOKKEEPING_WRAPPERS = (
    gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics, gym.wrappers.TimeLimit, ActionMaskWrapper,
)  # fmt: skip
RETURN_PRESERVING_WRAPPERS = (
    *BOOKKEEPING_WRAPPERS, gym.ObservationWrapper, gym.wrappers.FrameStackObservation,
    gym.wrappers.RecordVideo,
)  # fmt: skip


class EnvFactory(ExitStack):
    """Creates instances, and closes them all on exit: `close` may free a process-wide resource."""

    def __init__(
        self,
        config: Config,
        make_env: MakeEnv | None,
        make_encoder: MakeEncoder = ObservationEncoder,
    ) -> None:
        super().__init__()
        if make_env is not None and not callable(make_env):
            raise InputError(f"make_env must be a function that creates an env, got {make_env}")
        self.config = config
        self.make_env = make_env
        self.make_encoder = make_encoder
        self.env_ids: set[int] = set()  # the stack keeps each alive, so no id is reused

    def create_instance(self) -> EnvInstance:
        env = self.make_env() if self.make_env else make_registered_env(self.config)
        if not isinstance(env, gym.Env):
            raise InputError(
                f"make_env must return one gymnasium.Env, got {env}; use make_vector_env"
            )
        if id(env.unwrapped) in self.env_ids:
            raise InputError(f"make_env must return a new instance per call, got {env} twice")
        self.env_ids.add(id(env.unwrapped))
        self.enter_context(env)
        validate_wrappers(env)
        for wrapper in iterate_wrappers(env):
            if isinstance(wrapper, gym.wrappers.RecordVideo):  # each instance numbers from 0
                wrapper.name_prefix += f"-{uuid.uuid4().hex[:8]}"
        return EnvInstance(env, self.config.max_episode_steps, self.make_encoder)


def validate_instance_count(name: str, count: int) -> None:
    if count > MAX_SEPARATE_INSTANCES:
        raise InputError(
            f"{name} must be at most {MAX_SEPARATE_INSTANCES} for separate instances, got {count}"
        )


def validate_wrappers(env: object) -> None:
    normalizers = (
        gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward,
        gym.wrappers.vector.NormalizeObservation, gym.wrappers.vector.NormalizeReward,
    )  # fmt: skip
    for wrapper in iterate_wrappers(env):
        if isinstance(wrapper, normalizers) and wrapper.update_running_mean:
            raise InputError(
                f"the running statistics of {type(wrapper).__name__} would differ between "
                "instances and would not be saved; remove it, and set `auto_scale=True`"
            )


def build_make_kwargs(config: Config) -> dict[str, Any]:
    """Return the keyword arguments of `gym.make` and `gym.make_vec`."""
    kwargs = copy.deepcopy(config.env_kwargs or {})  # an instance may mutate them
    if config.max_episode_steps:
        kwargs["max_episode_steps"] = config.max_episode_steps
    return kwargs


def make_registered_env(config: Config, **overrides: Any) -> Env:
    """Call `gym.make`. An error in the user's own module or constructor keeps its traceback."""
    kwargs = build_make_kwargs(config) | overrides
    spec = find_spec(config.env)
    entry_point = spec.entry_point if spec else None  # a callable, or "module:name"
    is_library_code = str(getattr(entry_point, "__module__", entry_point)).startswith("gymnasium.")
    if spec and not is_library_code:
        validate_env_kwargs(spec, kwargs)
    input_error_type = Exception if is_library_code else gym.error.Error
    try:
        return gym.make(config.env, disable_env_checker=True, **kwargs)
    except input_error_type as error:
        hint = "" if spec else "; write module:Id if a package provides it"
        raise InputError(
            f"cannot make env={config.env} with env_kwargs={config.env_kwargs}{hint}\n{error}"
        ) from error


def find_spec(env_id: str) -> EnvSpec | None:
    """Return the registered spec of `Id` or `module:Id`, after importing the module."""
    module_name, _, name = env_id.rpartition(":")
    if module_name.startswith("."):
        raise InputError(f"env must be Id or module:Id with an absolute module, got {env_id}")
    if module_name:
        try:
            importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise  # the module exists, and one of its own imports failed
            raise InputError(f"env={env_id} must be Id or module:Id, but: {error}") from None
    return gym.registry.get(name)


def validate_env_kwargs(spec: EnvSpec, kwargs: dict[str, Any]) -> None:
    creator: Any = spec.entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    signature = inspect.signature(creator)
    make_parameters = "max_episode_steps", "disable_env_checker"  # which `gym.make` consumes
    try:
        signature.bind_partial(**{name: None for name in kwargs if name not in make_parameters})
    except TypeError as error:
        raise InputError(f"env={spec.id} does not accept env_kwargs={kwargs}: {error}") from None


def is_gymnasium_task(instance: EnvInstance) -> bool:
    """Return whether the task is known to have short, independent and inexpensive episodes."""
    packages = tuple(f"gymnasium.envs.{name}." for name in ("classic_control", "box2d", "toy_text"))
    stateless_wrappers = *BOOKKEEPING_WRAPPERS, gym.wrappers.FlattenObservation
    return (
        type(instance.env.unwrapped).__module__.startswith(packages)
        and all(type(wrapper) in stateless_wrappers for wrapper in iterate_wrappers(instance.env))
        and instance.env.render_mode is None
        and (instance.time_limit or math.inf) <= 1000
    )


def get_goal(factory: EnvFactory, instance: EnvInstance) -> float:
    """Return `config.goal`, else the threshold of a task that is as registered, else infinity."""
    if factory.config.goal is not None:
        return factory.config.goal
    spec = instance.env.unwrapped.spec
    registered = gym.registry.get(spec.id) if spec else None
    if not spec or not registered or registered.reward_threshold is None:
        return math.inf
    ignored = {"render_mode": None}
    has_same_kwargs = data_equivalence(spec.kwargs | ignored, registered.kwargs | ignored)
    has_same_limit = instance.time_limit == registered.max_episode_steps
    has_same_returns = not factory.make_env or all(
        isinstance(item, RETURN_PRESERVING_WRAPPERS) for item in iterate_wrappers(instance.env)
    )
    is_unchanged = has_same_kwargs and has_same_limit and has_same_returns
    return registered.reward_threshold if is_unchanged else math.inf
