"""The reference's settings with the lab's added, their validation, and the presets."""

import math
from dataclasses import Field, dataclass, field, fields
from types import NoneType
from typing import Any, get_args

import numpy as np

import ddqn
from ddqn_lab.errors import InputError


@dataclass
class Config(ddqn.Config):
    env_kwargs: dict[str, Any] | None = field(default=None, doc="environment arguments")
    max_episode_steps: int | None = field(default=None, doc="time limit; None: the environment's")
    vectorization_mode: str = field(default="sync", doc="sync, async or vector_entry_point")
    n_step: int = field(default=1, doc="maximum number of rewards in a TD target")
    max_repeat: int = field(default=1, doc="maximum steps that a non-greedy action lasts")
    twin: bool = field(default=False, doc="train two networks, which swap roles at each sync")
    optimizer: str = field(default="rmsprop", doc="rmsprop or adam")
    layer_norm: bool = field(default=False, doc="LayerNorm before each ReLU")
    auto_scale: bool = field(default=False, doc="normalize inputs and values by running statistics")
    init_gain: float = field(default=1.0, doc="initial gain of the first layer and of LayerNorms")
    average_steps: int = field(default=0, doc="time constant of the weights' moving average")
    row_episodes: int = field(default=10, doc="episodes in each row of metrics")
    eval_episodes: int = field(default=100, doc="episodes in the final score")
    eval_envs: int | None = field(default=None, doc="evaluation instances; None: automatic")
    checkpoint_seconds: float = field(default=300.0, doc="seconds between checkpoints; 0: none")
    tensorboard: bool = field(default=False, doc="also write the metrics for TensorBoard")
    device: str = field(default="cpu", doc="torch device, such as cuda")
    threads: int = field(default=1, doc="torch threads")

    @property
    def capacity(self) -> int:
        """The effective `buffer_size`."""
        return self.buffer_size or self.num_envs

    @property
    def samples(self) -> int:
        """The effective `batch_size`."""
        return self.batch_size or self.num_envs

    def __post_init__(self) -> None:
        for setting in fields(Config):
            setattr(self, setting.name, coerce_field(setting, getattr(self, setting.name)))
        super().__post_init__()
        for name in POSITIVE_FIELDS:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive and finite, got {value}")
        for name in "checkpoint_seconds", "average_steps":
            if getattr(self, name) < 0:
                raise InputError(f"{name} must be non-negative, got {getattr(self, name)}")
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                raise InputError(f"{name} must be {' or '.join(choices)}, got {value}")
        if self.threads > MAX_THREADS:
            raise InputError(f"threads must be at most {MAX_THREADS}, got {self.threads}")
        if self.twin and self.polyak:
            raise InputError(f"twin=True requires polyak=0, got polyak={self.polyak}")
        # With less, an iteration could evict transitions that no update has had access to.
        min_capacity = self.num_envs * (self.collect_steps + self.n_step - 1)
        if self.capacity < min_capacity:
            raise InputError(
                f"buffer_size must be at least {min_capacity} for n_step={self.n_step}, "
                f"got {self.capacity}"
            )


PRESETS: dict[str, dict[str, Any]] = ddqn.PRESETS | {
    "fast": dict(
        steps=1_000_000, num_envs=16, epsilon_end=0.1, epsilon_steps=10_000, max_repeat=4, n_step=8,
        batch_size=128, hidden=(96, 64), layer_norm=True, auto_scale=True, init_gain=4,
        optimizer="adam", lr=0.005, sync_every=8, average_steps=500, eval_every=3200,
        row_episodes=5,
    ),
}  # fmt: skip
POSITIVE_FIELDS = (
    "max_episode_steps", "n_step", "max_repeat", "init_gain", "eval_episodes", "eval_envs",
    "row_episodes", "threads",
)  # fmt: skip
MAX_THREADS = 1024
CHOICES = {
    "optimizer": ("rmsprop", "adam"),
    "vectorization_mode": ("sync", "async", "vector_entry_point"),
}
MLP_FIELDS = "hidden", "layer_norm", "auto_scale", "init_gain"  # used only by `mlp`
OUTPUT_FIELDS = "checkpoint_seconds", "tensorboard"  # affect neither learning nor evaluation


def coerce_field(setting: Field[Any], value: Any) -> Any:
    """Check the type of `value`. The reference then converts numbers and checks ranges."""
    name = setting.name
    types = get_args(setting.type) or (setting.type,)
    if value is None and NoneType in types:
        return None
    if name == "env_kwargs":
        if not isinstance(value, dict):
            raise InputError(f"env_kwargs must be a dict, got {value!r}")
        return copy_as_builtin(value)
    if name == "hidden":
        return [validate_number(name, size) for size in np.ravel(value).tolist()]
    if str in types:
        return str(value)
    if bool in types:
        if value not in (True, False):
            raise InputError(f"{name} must be True or False, got {value!r}")
        return bool(value)
    return validate_number(name, value)


def validate_number(name: str, value: Any) -> Any:
    if not isinstance(value, int | float | np.number) or math.isnan(value):
        raise InputError(f"{name} must be a number, got {value!r}")
    return value


def copy_as_builtin(value: Any) -> Any:
    """Deep-copy `env_kwargs` as built-in types, which `torch.load` accepts."""
    if isinstance(value, dict):
        return {copy_as_builtin(key): copy_as_builtin(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copy_as_builtin, value))
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) not in (NoneType, bool, int, float, complex, str, bytes):
        raise InputError(f"env_kwargs must hold only numbers, strings and lists, got {value!r}")
    return value
