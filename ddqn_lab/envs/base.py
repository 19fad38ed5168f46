"""`EnvBatch`, the one interface through which training and evaluation step environments."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ddqn_lab.envs.instance import EnvInstance, EpisodeRecord
from ddqn_lab.envs.spaces import Observations

type BatchRecords = list[list[EpisodeRecord] | None]  # by instance; None if not recorded


class VectorStep(NamedTuple):
    observations: Observations  # at the end of an episode, its final observation
    rewards: np.ndarray  # (num_envs,), as are the flags
    terminated: np.ndarray
    truncated: np.ndarray
    has_stepped: np.ndarray  # False for an instance that was skipped, or was only reset
    final_infos: dict[int, dict[str, float]]  # by instance, for each episode that has ended


class EnvBatch(ABC):
    """Instances of one task. A `mask` selects instances, and the other rows then mean nothing."""

    num_envs: int
    template: EnvInstance  # an instance in this process, which has the spaces and the time limit
    is_concurrent = True  # other work can run between `send` and `receive`

    @abstractmethod
    def reset(self, seeds: Sequence[int | None], mask: np.ndarray | None = None) -> Observations:
        """Start an episode in each selected instance."""

    @abstractmethod
    def send(self, actions: np.ndarray, mask: np.ndarray | None = None) -> None:
        """Start a step in each selected instance."""

    @abstractmethod
    def receive(self) -> VectorStep:
        """Wait for the step that `send` started."""

    @abstractmethod
    def reset_ended(self) -> Observations:
        """Follow each episode that the latest step ended with a new one. Return every row."""

    @abstractmethod
    def get_attribute(self, index: int, name: str) -> Any: ...

    @abstractmethod
    def get_records(self) -> BatchRecords:
        """Return what `replay_episodes` needs to restore the episodes in progress."""

    @abstractmethod
    def replay_episodes(self, records: BatchRecords) -> Observations | None:
        """Return the observations that `records` lead to, or None if the episodes differ."""

    def close(self) -> None:  # noqa: B027
        """End any subprocesses. The factory closes the instances in this process."""

    def __getitem__(self, index: int) -> InstanceAttributes:
        return InstanceAttributes(self, range(self.num_envs)[index])


class InstanceAttributes(NamedTuple):
    batch: EnvBatch
    instance_index: int

    def get_wrapper_attr(self, name: str) -> Any:
        return self.batch.get_attribute(self.instance_index, name)
