"""The replay buffer, the memory that it needs, and the accumulation of n-step returns."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from ddqn import Batch, Transition
from ddqn_lab.config import Config
from ddqn_lab.envs.checks import ProbeStep
from ddqn_lab.envs.spaces import ObservationEncoder, Observations
from ddqn_lab.errors import InputError
from ddqn_lab.learning.frames import FrameStore, find_new_frames, find_shifts, grow_rows
from ddqn_lab.runtime import get_memory_limit

MAX_PENDING_TRANSITIONS = 256  # transitions are written in batches, which is faster
SCALAR_DTYPE = np.dtype([("action", np.int64), ("reward", np.float32), ("discount", np.float32)])


class TransitionSink(Protocol):
    """What a collector needs of a buffer."""

    def add(self, transition: Transition) -> None: ...

    def add_observations(
        self, batch: Observations, previous: Observations, mask: np.ndarray
    ) -> None: ...


class ReplayBuffer:
    """A ring buffer with the reference's interface, whose frames and batches are on `device`."""

    def __init__(self, capacity: int, rng: np.random.Generator, device: str = "cpu") -> None:
        self.capacity = capacity
        self.rng = rng
        self.device = device
        self.position = 0  # index of the next write
        self.transition_count = 0
        self.pending: dict[int, Transition] = {}  # added but not yet written, by index
        self.scalars = np.zeros(0, SCALAR_DTYPE)
        self.stores: list[FrameStore] = []  # one per part of an observation

    def __len__(self) -> int:
        return self.transition_count

    def add_observations(
        self, batch: Observations, previous: Observations, mask: np.ndarray
    ) -> None:
        """Store the frames that `batch` has gained over `previous`, in the rows of `mask`."""
        for store in self.stores or self.create_stores(batch.encoder):
            store.add_batch(batch, previous, mask)

    def add(self, transition: Transition) -> None:
        self.pending[self.position] = transition
        self.position = (self.position + 1) % self.capacity
        self.transition_count = min(self.transition_count + 1, self.capacity)
        if len(self.pending) == min(MAX_PENDING_TRANSITIONS, self.capacity):
            self.write_pending()

    def choose(self, size: int) -> np.ndarray:
        """Return the indices of a batch."""
        return self.rng.choice(len(self), size, replace=False)

    def sample(self, batch_size: int) -> Batch:
        self.write_pending()
        rows = self.choose(batch_size)
        states, next_states = zip(*(store.read(rows) for store in self.stores), strict=True)
        actions, rewards, discounts = (
            torch.from_numpy(self.scalars[name][rows]).to(self.device)
            for name in ("action", "reward", "discount")
        )
        decode = self.encoder.decode
        return Batch(decode(states), actions, rewards, decode(next_states), discounts)

    def write_pending(self) -> None:
        if not self.pending:
            return
        rows = list(self.pending)
        transitions = list(self.pending.values())
        self.scalars = grow_rows(self.scalars, len(self), self.capacity)
        self.scalars[rows] = [(item.action, item.reward, item.discount) for item in transitions]
        states: Any = [state for item in transitions for state in (item.state, item.next_state)]
        for store in self.stores or self.create_stores(states[0].observations.encoder):
            store.write(rows, states, len(self))
        self.pending.clear()

    def create_stores(self, encoder: ObservationEncoder) -> list[FrameStore]:
        self.encoder = encoder
        for index, part in enumerate(encoder.parts):
            self.stores.append(FrameStore(part, index, self.capacity, self.device))
        return self.stores

    def state_dict(self) -> dict[str, Any]:
        self.write_pending()
        return {
            "position": self.position,
            "transition_count": self.transition_count,
            "scalars": self.scalars.view(np.uint8),
            "stores": [store.state_dict() for store in self.stores],
            "encoder": self.encoder if self.stores else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore an empty buffer."""
        self.position = state["position"]
        self.transition_count = state["transition_count"]
        if self.transition_count:
            self.scalars = state["scalars"].view(SCALAR_DTYPE).copy()
            stores = self.create_stores(state["encoder"])
            for store, store_state in zip(stores, state["stores"], strict=True):
                store.load_state_dict(store_state, len(self))


def estimate_transition_bytes(steps: Sequence[ProbeStep]) -> float:
    """Estimate the bytes that replay needs per transition, from a few consecutive steps."""
    total_bytes = float(SCALAR_DTYPE.itemsize)
    episode_count = sum(step.has_ended for step in steps)
    for index, frames in enumerate(steps[0].row):
        stacks = np.array([step.next_row[index] for step in steps])
        shifts = find_shifts(stacks, np.array([step.row[index] for step in steps]))
        frame_count = find_new_frames(stacks, shifts).sum()
        frame_count += episode_count * find_new_frames(frames[None]).sum()  # of the resets
        index_bytes = 2 * len(frames) * np.dtype(np.int32).itemsize
        total_bytes += frames[0].nbytes * frame_count / len(steps) + index_bytes
    return total_bytes


def check_replay_memory(config: Config, buffer_count: int, transition_bytes: float) -> None:
    """A buffer grows as it fills, so one that is too large would otherwise fail hours later."""
    required_bytes = min(buffer_count * config.capacity, config.steps) * transition_bytes
    available_bytes = get_memory_limit(config.device)
    if required_bytes > available_bytes:
        raise InputError(
            f"buffer_size={config.capacity} needs {required_bytes / 1e9:,.1f} GB, more than the "
            f"{available_bytes / 1e9:,.1f} GB of memory"
        )


class NStepAccumulator:
    """Sums one environment instance's consecutive steps into transitions of up to `n_step` steps.

    A transition gets the reward r₀ + γr₁ + … and the discount γⁿ, so rewards propagate n times
    faster. At n = 1 it is unchanged.
    """

    def __init__(self, n_step: int) -> None:
        self.n_step = n_step
        self.window: list[Transition] = []

    def add(self, transition: Transition) -> list[Transition]:
        """Append a step, and return the transitions that it completes."""
        self.window.append(transition)
        return [self.pop_oldest()] if len(self.window) == self.n_step else []

    def flush(self) -> list[Transition]:
        """Return all incomplete transitions, each ending at the latest state."""
        return [self.pop_oldest() for _ in range(len(self.window))]

    def pop_oldest(self) -> Transition:
        reward = 0.0
        discount = 1.0
        for step in self.window:
            reward += discount * step.reward
            discount *= step.discount
        next_state = self.window[-1].next_state
        oldest = self.window.pop(0)
        return Transition(oldest.state, oldest.action, reward, next_state, discount)
