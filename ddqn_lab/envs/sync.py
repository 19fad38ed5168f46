"""The backend whose instances step one after another, in this process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ddqn_lab.envs.base import BatchRecords, EnvBatch, VectorStep
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.spaces import Observations, Row


class SyncBatch(EnvBatch):
    """Calls a method of each `EnvInstance`, and stacks the results. A subclass calls remotely."""

    is_concurrent = False

    def __init__(self, instances: Sequence[EnvInstance]) -> None:
        self.instances = instances
        self.template = instances[0]
        self.num_envs = len(instances)
        self.observations: Observations | None = None  # the latest of each instance

    def start_calls(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> None:
        """Call `method` in each instance whose index is a key of `arguments`."""
        self.results = [getattr(self.instances[i], method)(*item) for i, item in arguments.items()]

    def wait_for_results(self) -> list[Any]:
        return self.results

    def call(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        self.start_calls(method, arguments)
        return self.wait_for_results()

    def get_indices(self, mask: np.ndarray | None) -> Sequence[int]:
        return range(self.num_envs) if mask is None else mask.nonzero()[0].tolist()

    def set_rows(self, indices: Sequence[int], rows: Sequence[Row]) -> Observations:
        encoder = self.template.encoder
        if self.observations is None:
            self.observations = encoder.stack_rows([rows[0]] * self.num_envs)
        if rows:
            self.observations = self.observations.replace_rows(indices, encoder.stack_rows(rows))
        return self.observations

    def reset(self, seeds: Sequence[int | None], mask: np.ndarray | None = None) -> Observations:
        indices = self.get_indices(mask)
        return self.set_rows(indices, self.call("reset", {i: (seeds[i],) for i in indices}))

    def send(self, actions: np.ndarray, mask: np.ndarray | None = None) -> None:
        self.stepped_indices = self.get_indices(mask)
        action_list = actions.tolist()
        self.start_calls("step", {i: (action_list[i],) for i in self.stepped_indices})

    def receive(self) -> VectorStep:
        indices = self.stepped_indices
        rows, rewards, terminated, truncated, infos = zip(*self.wait_for_results(), strict=True)
        columns = np.zeros((4, self.num_envs))
        columns[:, indices] = rewards, terminated, truncated, [True] * len(indices)
        final_infos = {i: info for i, info in zip(indices, infos, strict=True) if info is not None}
        self.ended_indices = list(final_infos)
        flags = columns[1:].astype(bool)
        return VectorStep._make([self.set_rows(indices, rows), columns[0], *flags, final_infos])

    def reset_ended(self) -> Observations:
        rows = self.call("reset", dict.fromkeys(self.ended_indices, ()))
        return self.set_rows(self.ended_indices, rows)

    def get_attribute(self, index: int, name: str) -> Any:
        return self.call("get_wrapper_attr", {index: (name,)})[0]

    def get_records(self) -> BatchRecords:
        return self.call("get_records", dict.fromkeys(range(self.num_envs), ()))

    def replay_episodes(self, records: BatchRecords) -> Observations | None:
        if not all(records):
            return None
        rows = self.call("replay_episodes", {i: (item,) for i, item in enumerate(records)})
        return self.set_rows(range(self.num_envs), rows) if all(rows) else None
