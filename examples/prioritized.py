"""Prioritized replay (Schaul and others, 2016), as an example of a custom agent."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import ddqn_lab as lab

ALPHA = 0.6  # the priority exponent: 0 is uniform replay
BETA = 0.4  # the initial importance-sampling exponent, which rises to 1


class PrioritizedBuffer(lab.ReplayBuffer):
    """Samples transition i with probability P(i) ∝ |error|^α. For millions, use a sum tree."""

    former_names = ("ReplayBuffer",)  # in atari.py's checkpoints without priorities

    def __init__(self, capacity: int, rng: np.random.Generator, device: str) -> None:
        super().__init__(capacity, rng, device)
        self.priorities = np.ones(capacity)
        self.max_priority = 1.0

    def add(self, transition: lab.Transition) -> None:
        self.priorities[self.position] = self.max_priority  # so that it is sampled soon
        super().add(transition)

    def choose(self, size: int) -> np.ndarray:
        cumulative = self.priorities[: len(self)].cumsum()
        self.sampled_indices = cumulative.searchsorted(self.rng.random(size) * cumulative[-1])
        return self.sampled_indices

    def set_priorities(self, indices: np.ndarray | slice, priorities: np.ndarray | float) -> None:
        self.priorities[indices] = priorities
        self.max_priority = self.priorities.max()

    def state_dict(self) -> dict[str, Any]:  # this and the next method are for --resume
        return super().state_dict() | {"priorities": self.priorities}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.set_priorities(slice(None), state.get("priorities", 1))


class PrioritizedAgent(lab.Agent):
    buffer: PrioritizedBuffer

    def __init__(self, config: lab.Config, make_network: Any, rng: np.random.Generator) -> None:
        super().__init__(config, make_network, rng)
        self.buffer = PrioritizedBuffer(config.capacity, rng, config.device)

    def get_beta(self) -> float:
        return BETA + (1 - BETA) * self.progress

    def losses(self, q: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        indices = self.buffer.sampled_indices
        weights = self.buffer.priorities[indices] ** -self.get_beta()  # ∝ (N · P(i))^−β
        errors = (y - q).abs().numpy(force=True) + 1e-6  # keeps every probability positive
        self.buffer.set_priorities(indices, errors**ALPHA)
        return q.new_tensor(weights / weights.max()) * super().losses(q, y)


if __name__ == "__main__":
    lab.main(make_agent=PrioritizedAgent)
