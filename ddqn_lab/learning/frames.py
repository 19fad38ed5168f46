"""The observations in a replay buffer, with each frame stored once."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ddqn_lab.envs.spaces import Observations, Part

STACK_SHIFTS = 1, 3  # a step adds one frame to a stack, or the three channels of one


class FrameStore:
    """One part of the states and next states in a replay buffer.

    Consecutive states share most of a frame stack, and a next state is a later transition's state.
    So a transition holds only slots. A slot is reused once no transition and no live batch has it.
    """

    def __init__(self, part: Part, part_index: int, capacity: int, device: str) -> None:
        self.part_index = part_index
        self.capacity = capacity
        self.device = device
        self.indices = np.zeros((0, 2, part.frame_count), np.int32)  # (rows, s or s', frames)
        self.frames = torch.from_numpy(np.zeros((0, part.frame_size), part.dtype)).to(device)
        self.row_count = 0
        self.slot_count = 0  # the slots beyond these have never been written, and use no RAM
        self.free_slots: list[int] = []
        self.batch_slots: WeakKeyDictionary[Observations, np.ndarray] = WeakKeyDictionary()

    def get_slots(self, batch: Observations) -> np.ndarray:
        """Return the slots (N, frame_count) of the frames of `batch`, which is stored if new."""
        slots = self.batch_slots.get(batch)
        if slots is None:
            frames = batch.arrays[self.part_index]
            slots = self.batch_slots[batch] = self.store_stacks(frames, find_new_frames(frames))
        return slots

    def add_batch(self, batch: Observations, previous: Observations, mask: np.ndarray) -> None:
        """Store `batch`, which follows `previous` in the rows of `mask`, and else equals it."""
        slots = self.get_slots(previous).copy()
        rows = slice(None) if mask.all() else mask
        frames = batch.arrays[self.part_index][rows]
        if frames.shape[1] == 1:
            slots[rows] = self.store_frames(frames[:, 0])[:, None]
        else:
            shifts = find_shifts(frames, previous.arrays[self.part_index][rows])
            new_slots = self.store_stacks(frames, find_new_frames(frames, shifts))
            for shift in STACK_SHIFTS:
                new_slots[shifts == shift, :-shift] = slots[rows][shifts == shift, shift:]
            slots[rows] = new_slots
        self.batch_slots[batch] = slots

    def store_stacks(self, stacks: np.ndarray, is_new: np.ndarray) -> np.ndarray:
        """Store the new frames, and return for each frame the slot of the latest new one."""
        slots: np.ndarray = self.store_frames(stacks[is_new])[is_new.cumsum() - 1]
        return slots.reshape(is_new.shape)

    def store_frames(self, frames: np.ndarray) -> np.ndarray:
        count = len(frames)
        if len(self.free_slots) < count:
            self.reserve_slots(count)
        slots = np.array(self.free_slots[-count:])
        del self.free_slots[-count:]
        indices = torch.from_numpy(slots).to(self.device)
        self.frames.index_copy_(0, indices, torch.from_numpy(frames).to(self.device))
        return slots

    def write(self, rows: list[int], states: list[Any], row_count: int) -> None:
        """Set `rows` to consecutive pairs of `states`. `row_count` includes `rows`."""
        slots = np.array([self.get_slots(batch)[index] for batch, index in states])
        self.indices = grow_rows(self.indices, row_count, self.capacity)
        self.indices[rows] = slots.reshape(len(rows), 2, -1)
        self.row_count = row_count

    def read(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the frames of the states and of the next states, (B, frame_count, frame_size)."""
        slots = self.indices[rows].swapaxes(0, 1)  # (2, B, frame_count)
        frames = self.frames.index_select(0, torch.from_numpy(slots.ravel()).to(self.device))
        states, next_states = frames.view(*slots.shape, -1)
        return states, next_states

    def reserve_slots(self, required_count: int) -> None:
        if self.row_count == self.capacity:  # before that, no transition has been evicted
            is_free = np.ones(self.slot_count, bool)
            chunks = np.array_split(self.indices, 16)  # indexing copies its indices as int64
            for slots in *chunks, *self.batch_slots.values():
                is_free[slots] = False
            self.free_slots = np.flatnonzero(is_free).tolist()
        # The spare slots amortize the search above, which reads all indices.
        spare_count = max(self.slot_count, len(self.indices) // 16) // 192
        missing_count = required_count + spare_count - len(self.free_slots)
        if missing_count > 0:
            self.add_slots(missing_count)

    def add_slots(self, count: int) -> None:
        start = self.slot_count
        self.slot_count += count
        if self.slot_count > len(self.frames):
            # A reallocation holds two copies. Sizes are thirds of the projected final size, so
            # the last one copies less than half of it, and does not raise the peak.
            size = 1.25 * self.slot_count * self.capacity / max(1, self.row_count)
            while size > 3.75 * self.slot_count:
                size /= 3
            frames = self.frames.new_empty(int(size), self.frames.shape[1])
            frames[:start] = self.frames[:start]
            self.frames = frames
        self.frames[start : self.slot_count] = 0  # a checkpoint must not hold uninitialized memory
        self.free_slots.extend(range(start, self.slot_count))

    def state_dict(self) -> dict[str, np.ndarray]:
        frames = self.frames[: self.slot_count].numpy(force=True)  # on the CPU, a view
        return dict(indices=self.indices, frames=frames, free_slots=np.array(self.free_slots))

    def load_state_dict(self, state: dict[str, np.ndarray], row_count: int) -> None:
        self.indices = state["indices"].copy()
        self.row_count = row_count
        self.add_slots(len(state["frames"]))
        self.frames[: self.slot_count] = torch.from_numpy(state["frames"])
        self.free_slots = state["free_slots"].tolist()


def find_shifts(stacks: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return how many frames each stack (N, frames, size) has gained, or 0 if it is unrelated."""
    shifts = np.zeros(len(stacks), int)
    for shift in STACK_SHIFTS:
        if shift < stacks.shape[1] and not shifts.all():
            is_shifted = (stacks[:, :-shift] == previous[:, shift:]).all(axis=(1, 2))
            shifts[is_shifted & (shifts == 0)] = shift
    return shifts


def find_new_frames(stacks: np.ndarray, shifts: np.ndarray | None = None) -> np.ndarray:
    """Flag the frames (N, frames) that are not in the previous stack, nor padding that repeats."""
    shifts = np.zeros(len(stacks), int) if shifts is None else shifts
    is_new = np.arange(stacks.shape[1], 0, -1) <= shifts[:, None]
    unrelated = stacks[shifts == 0]
    is_new[shifts == 0, 0] = True
    is_new[shifts == 0, 1:] = (unrelated[:, 1:] != unrelated[:, :-1]).any(axis=2)
    return is_new


def grow_rows(array: np.ndarray, row_count: int, capacity: int) -> np.ndarray:
    """Return `array` with at least `row_count` rows. A run may never reach `capacity`."""
    if row_count <= len(array):
        return array
    grown = np.zeros((min(2 * row_count, capacity), *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
