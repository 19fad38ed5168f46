"""Observations of any space: validation, compact arrays, and conversion to network inputs."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from ddqn_lab.errors import InputError

type Space = gym.Space[Any]
type Row = list[np.ndarray]  # one observation: (frame_count, frame_size) for each part
type MakeEncoder = Callable[[Space], ObservationEncoder]
MASK_KEY = "action_mask"
MIN_FRAME_BYTES = 128  # for smaller frames, the indices cost about what sharing them saves
COMPACT_DTYPES = np.bool_, np.uint8, np.int8, np.int16, np.float16  # others are stored as float32


@dataclass(eq=False)
class Observations:
    """One observation for each of N instances. The arrays are never modified."""

    arrays: list[np.ndarray]  # (N, frame_count, frame_size) for each part
    encoder: ObservationEncoder

    def __len__(self) -> int:
        return len(self.arrays[0])

    def select_rows(self, indices: np.ndarray | slice) -> Observations:
        return Observations([array[indices] for array in self.arrays], self.encoder)

    def replace_rows(self, indices: Sequence[int], rows: Observations) -> Observations:
        """Return a batch that has `rows` at the ascending `indices`."""
        if len(indices) == len(self):
            return rows
        arrays = [array.copy() for array in self.arrays]
        for array, new_rows in zip(arrays, rows.arrays, strict=True):
            array[indices] = new_rows
        return Observations(arrays, self.encoder)

    def find_equal_rows(self, other: Observations) -> np.ndarray:
        pairs = zip(self.arrays, other.arrays, strict=True)
        is_equal = [(first == second).all(axis=(1, 2)) for first, second in pairs]  # (parts, N)
        return np.asarray(np.all(is_equal, axis=0))

    def convert_to_inputs(self, device: str) -> Tensor:
        """Return float32 inputs (N, ...), which a network may modify in place."""
        copies = [torch.from_numpy(array).to(device, copy=True) for array in self.arrays]
        return self.encoder.decode(copies)


class State(NamedTuple):
    """One instance's observation, as a reference into a batch."""

    observations: Observations
    row_index: int

    def get_row(self) -> Row:
        return [array[self.row_index] for array in self.observations.arrays]

    def __repr__(self) -> str:
        return f"State({stack_states([self]).convert_to_inputs('cpu')[0].numpy()})"


def stack_states(states: Sequence[State]) -> Observations:
    return states[0].observations.encoder.stack_rows([state.get_row() for state in states])


class Part(ABC):
    """A leaf of an observation space, stored as `frame_count` frames of `frame_size` numbers."""

    dtype: np.dtype[Any]
    frame_count = 1
    frame_size: int

    @abstractmethod
    def encode(self, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        """Validate `value`, and return a copy of shape (*batch_shape, frame_count, frame_size)."""

    @abstractmethod
    def decode(self, frames: Tensor) -> Tensor:
        """Convert frames (B, frame_count, frame_size) to float32 inputs (B, ...)."""


class ArrayPart(Part):
    """An array. A large one is split along its stack axis, so that replay can share its frames."""

    def __init__(self, space: Any, is_scaled: bool) -> None:
        self.space = space
        self.is_scaled = is_scaled
        self.shape = space.shape if isinstance(space, Box) else (gym.spaces.flatdim(space),)
        is_compact = space.shape is not None and space.dtype in COMPACT_DTYPES
        self.dtype = np.dtype(space.dtype if is_compact else np.float32)
        self.frame_size = math.prod(self.shape)
        self.is_stack_last = False
        if len(self.shape) > 1:
            has_channels_last = len(self.shape) == 3 and self.shape[-1] < self.shape[0]
            stack_size = self.shape[-1 if has_channels_last else 0]
            if self.frame_size * self.dtype.itemsize >= MIN_FRAME_BYTES * stack_size:
                self.is_stack_last = has_channels_last
                self.frame_count = stack_size
                self.frame_size //= stack_size

    def encode(self, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        if self.space.shape is None:  # such as Text
            items = value if batch_shape else [value]
            array = np.array([gym.spaces.flatten(self.space, item) for item in items])
        else:
            array = validate_array(self.space, value, batch_shape)
        if self.is_stack_last:
            array = np.moveaxis(array, -1, -3)
        frames = array.astype(self.dtype, order="C")
        return frames.reshape(*batch_shape, self.frame_count, self.frame_size)

    def decode(self, frames: Tensor) -> Tensor:
        if self.is_stack_last:
            frames = torch.stack(frames.unbind(dim=1), dim=2)  # (B, frame_size, frame_count)
        inputs = frames.reshape(-1, *self.shape).float()
        return inputs.div_(255) if self.is_scaled else inputs


class OneHotPart(Part):
    """A Discrete or a MultiDiscrete, stored as the indices of the ones in its one-hot vector."""

    dtype = np.dtype(np.int64)

    def __init__(self, space: Any) -> None:
        self.space = space
        sizes = space.n if isinstance(space, Discrete) else space.nvec
        self.sizes = np.ravel(sizes).astype(np.int64)
        self.starts = np.ravel(space.start).astype(np.int64)
        self.offsets = self.sizes.cumsum() - self.sizes
        self.frame_size = len(self.sizes)
        self.input_size = int(self.sizes.sum())

    def encode(self, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        array = validate_array(self.space, value, batch_shape).astype(np.int64)
        indices = array.reshape(*batch_shape, 1, self.frame_size) - self.starts
        if np.count_nonzero(indices // self.sizes):  # an index outside [0, size)
            raise InputError(f"observation {value} is not in {self.space}")
        return np.asarray(indices + self.offsets)

    def decode(self, frames: Tensor) -> Tensor:
        inputs = torch.zeros(len(frames), self.input_size, device=frames.device)
        return inputs.scatter_(1, frames.squeeze(1), 1)


class ObservationEncoder:
    """A Box keeps its shape. Other spaces are flattened and concatenated, as Gymnasium does."""

    def __init__(self, space: Space) -> None:
        self.space = space
        leaves = dict(iterate_leaves(space))
        for path, leaf in leaves.items():
            if not has_fixed_size(leaf):
                raise InputError(
                    f"observations must have a fixed size, got {path}{leaf}; remove or convert "
                    "it with a wrapper, such as gymnasium.wrappers.FilterObservation"
                )
        self.keeps_shape = isinstance(space, Box) and space.shape != ()
        self.box: Any = space if self.keeps_shape else gym.spaces.flatten_space(space)
        self.layout = ", ".join(path + describe_space(leaf) for path, leaf in leaves.items())
        self.parts = list(map(self.create_part, leaves.values()))

    def create_part(self, leaf: Space) -> Part:
        if isinstance(leaf, Discrete | MultiDiscrete):
            return OneHotPart(leaf)
        return ArrayPart(leaf, self.should_scale(leaf))

    def should_scale(self, leaf: Space) -> bool:
        return is_image(leaf)

    def find_action_mask(self) -> slice | None:
        """Return the inputs that hold the action mask, if the observation has one."""
        if not isinstance(self.space, Dict) or MASK_KEY not in self.space.keys():  # noqa: SIM118
            return None
        sizes = list(map(gym.spaces.flatdim, self.space.values()))
        index = list(self.space).index(MASK_KEY)
        return slice(sum(sizes[:index]), sum(sizes[: index + 1]))

    def encode(self, observation: Any, batch_shape: tuple[int, ...] = ()) -> Row:
        """Validate and copy `observation`. An environment may overwrite its array afterwards."""
        if self.keeps_shape:
            return [self.parts[0].encode(observation, batch_shape)]
        pairs = zip(self.parts, iterate_values(self.space, observation), strict=True)
        return [part.encode(value, batch_shape) for part, value in pairs]

    def encode_batch(self, observations: Any, count: int) -> Observations:
        """Encode the observations of a vector environment of `count` instances."""
        return Observations(self.encode(observations, (count,)), self)

    def stack_rows(self, rows: Sequence[Row]) -> Observations:
        return Observations(list(map(np.array, zip(*rows, strict=True))), self)

    def decode(self, frames_by_part: Sequence[Tensor]) -> Tensor:
        if self.keeps_shape:
            return self.parts[0].decode(frames_by_part[0])
        pairs = zip(self.parts, frames_by_part, strict=True)
        inputs = [part.decode(frames) for part, frames in pairs]
        return torch.cat([item.reshape(len(item), -1) for item in inputs], dim=1)


class IdentityEncoder(ObservationEncoder):
    """Keeps each observation as the environment gave it, for a policy that is no network."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def encode(self, observation: Any, batch_shape: tuple[int, ...] = ()) -> Row:
        array = np.empty((1, 1), object)
        array[0, 0] = copy.deepcopy(observation)
        return [array]

    def encode_batch(self, observations: Any, count: int) -> Observations:
        items = iterate(batch_space(self.space), observations)
        return self.stack_rows(list(map(self.encode, items)))


def is_image(space: Space) -> bool:
    return isinstance(space, Box) and space.dtype == np.uint8 and space.high.max() == 255


def has_fixed_size(space: Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a custom space
        return False


def iterate_leaves(space: Space, path: str = "") -> Iterator[tuple[str, Space]]:
    """Yield the innermost spaces and their paths, in the order in which they are flattened."""
    if isinstance(space, Dict | Tuple):
        for key, subspace in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from iterate_leaves(subspace, f"{path}[{key}] ")
    else:
        yield path, space


def iterate_values(space: Space, observation: Any) -> Iterator[Any]:
    """Yield the value that `observation` has for each leaf of `space`."""
    if isinstance(space, Dict):
        if not hasattr(observation, "keys") or observation.keys() != space.keys():
            raise InputError(f"observation must have the keys {list(space)}, got {observation!r}")
        for key, subspace in space.items():
            yield from iterate_values(subspace, observation[key])
    elif isinstance(space, Tuple):
        if not hasattr(observation, "__len__") or len(observation) != len(space):
            raise InputError(f"observation must have {len(space)} items, got {observation!r}")
        for subspace, value in zip(space, observation, strict=True):
            yield from iterate_values(subspace, value)
    else:
        yield observation


def describe_space(space: Space) -> str:
    """Describe what determines the meaning of a leaf's numbers. model.pt stores these strings."""
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = space.n if isinstance(space, Discrete) else space.nvec
        return f"one of {sizes.tolist()} from {space.start.tolist()}"
    if isinstance(space, Text):  # a character is encoded as its index in this list
        return f"text over {''.join(space.character_list)!r}"
    return f"{'image' if is_image(space) else 'array'} {space.shape}"


def validate_array(space: Any, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    """Return `value` as an array, unless conversion to the dtype of `space` would change it."""
    array = np.asarray(value)
    if array.shape != batch_shape + space.shape:
        raise InputError(f"observation must have the shape of {space}, got shape {array.shape}")
    may_change = array.dtype != space.dtype and space.dtype.kind != "f"
    if may_change and (array.astype(space.dtype) != array).any():
        raise InputError(f"observation {array} does not fit {space}; declare a Box of floats")
    return array
