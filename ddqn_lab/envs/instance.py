"""One environment instance, with the interface that the backends step."""

import math
from collections import deque
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple, TypedDict

import gymnasium as gym
import numpy as np

from ddqn_lab.envs.spaces import MakeEncoder, ObservationEncoder, Row
from ddqn_lab.errors import InputError

type Env = gym.Env[Any, Any]
DEFAULT_MAX_EPISODE_STEPS = 30_000  # where an episode without a time limit is cut


class StepResult(NamedTuple):
    row: Row
    reward: float
    terminated: bool
    truncated: bool
    final_info: dict[str, float] | None  # the numbers in `info`, if the episode has ended


class EpisodeRecord(TypedDict):
    """What repeats an episode. Pickling would silently lose a simulator's state."""

    seed: int | None  # of the latest seeded reset
    rng_state: Any  # of `np_random` before the reset, or None if the reset had the seed
    actions: list[int]
    total_reward: float | None  # None if unknown


class EnvInstance:
    """Encodes observations, numbers actions from 0, and ensures that episodes end.

    The spaces are read at the first `reset`, because some environments set them there.
    """

    def __init__(
        self,
        env: Env,
        max_episode_steps: int | None = None,
        make_encoder: MakeEncoder = ObservationEncoder,
    ) -> None:
        self.env = env
        self.make_encoder = make_encoder
        # Before the first reset, the attributes are only the parameters of the task.
        layers = *iterate_wrappers(env), env.unwrapped
        self.initial_attributes = [dict(layer.__dict__) for layer in layers]
        own_limit = get_time_limit(env)
        if own_limit and max_episode_steps and own_limit < max_episode_steps:
            raise InputError(
                f"max_episode_steps={max_episode_steps} exceeds make_env's time limit of "
                f"{own_limit}; raise that limit"
            )
        self.time_limit = max_episode_steps or own_limit
        # An environment enforces its own limit, in its own steps, which a wrapper may subdivide.
        self.max_steps = max_episode_steps or (math.inf if own_limit else DEFAULT_MAX_EPISODE_STEPS)
        self.actions: list[np.integer] = []  # the environment's action for each index
        # The previous episode shows whether a replay is exact when the current one has just begun.
        self.records: deque[EpisodeRecord] = deque(maxlen=2)

    @property
    def dimensions(self) -> tuple[tuple[int, ...], int]:
        """The shape of a network input, and the number of actions."""
        return tuple(map(int, self.encoder.box.shape)), len(self.actions)

    def read_spaces(self) -> None:
        for name in "observation_space", "action_space":
            if not hasattr(self.env, name):
                raise InputError(f"the environment must define {name}, but {self.env} does not")
        space = self.env.action_space
        if not isinstance(space, gym.spaces.Discrete):
            raise InputError(f"the environment must have Discrete actions, got {space}")
        self.encoder = self.make_encoder(self.env.observation_space)
        self.actions = list(space.start + np.arange(space.n, dtype=space.dtype))

    def reset(self, seed: int | None = None) -> Row:
        record = EpisodeRecord(seed=seed, rng_state=None, actions=[], total_reward=0.0)
        if seed is not None:
            self.records.clear()
        elif self.records and isinstance(self.env.np_random, np.random.Generator):
            record["seed"] = self.records[-1]["seed"]
            record["rng_state"] = self.env.np_random.bit_generator.state
        self.records.append(record)
        observation, self.initial_info = self.env.reset(seed=seed, options=None)
        if not self.actions:
            self.read_spaces()
        return self.encoder.encode(observation)

    def step(self, action: int) -> StepResult:
        observation, raw_reward, terminated, truncated, info = self.env.step(self.actions[action])
        try:
            reward = float(raw_reward)
        except TypeError:
            raise InputError(f"reward must be one number, got {raw_reward!r}") from None
        record = self.records[-1]
        record["actions"].append(action)
        record["total_reward"] = (record["total_reward"] or 0.0) + reward
        truncated = truncated or len(record["actions"]) == self.max_steps
        final_info = extract_numbers(info) if terminated or truncated else None
        row = self.encoder.encode(observation)
        return StepResult(row, reward, bool(terminated), bool(truncated), final_info)

    def get_records(self) -> list[EpisodeRecord]:
        return list(self.records)

    def replay_episodes(self, records: list[EpisodeRecord]) -> Row | None:
        """Repeat `records`, and return the last observation, or None if the episodes differ."""
        row = self.reset(records[0]["seed"])
        for record in records:
            if record["rng_state"]:
                self.env.np_random.bit_generator.state = record["rng_state"]
                row = self.reset()
            has_ended = False
            for action in record["actions"]:
                if has_ended:
                    return None
                row, _, terminated, truncated, _ = self.step(action)
                has_ended = terminated or truncated
            if record["total_reward"] not in (None, self.records[-1]["total_reward"]):
                return None
        return None if has_ended else row

    def get_wrapper_attr(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)


def extract_numbers(info: dict[str, Any]) -> dict[str, float]:
    return {str(key): float(item) for key, item in info.items() if isinstance(item, Real | np.bool)}


def iterate_wrappers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of a single or a vector environment, outermost first."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env


def get_time_limit(env: Env) -> int | None:
    """Return the lowest limit. `env.spec` would report the outermost."""
    wrappers = [item for item in iterate_wrappers(env) if isinstance(item, gym.wrappers.TimeLimit)]
    return min((wrapper._max_episode_steps for wrapper in wrappers), default=None)
