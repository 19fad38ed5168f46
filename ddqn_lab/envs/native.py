"""The backend that steps a `gymnasium.vector.VectorEnv`, in any autoreset mode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ddqn_lab.envs.base import BatchRecords, EnvBatch, VectorStep
from ddqn_lab.envs.instance import EnvInstance, extract_numbers
from ddqn_lab.envs.spaces import Observations
from ddqn_lab.errors import InputError

BACKGROUND_METHODS = {"send": "recv", "step_async": "step_wait"}  # to start, and to wait


class NativeBatch(EnvBatch):
    """A vector environment has no masks, so every instance steps, and every instance is reset."""

    def __init__(self, env: Any, template: EnvInstance) -> None:
        self.env = env
        self.template = template
        self.num_envs = env.num_envs
        self.autoreset_mode = get_autoreset_mode(env)
        self.start_method = find_start_method(env)
        self.env_actions = np.array(template.actions)

    def encode(self, observations: Any) -> Observations:
        return self.template.encoder.encode_batch(observations, self.num_envs)

    def reset(self, seeds: Sequence[int | None], mask: np.ndarray | None = None) -> Observations:
        self.observations = self.encode(self.env.reset(seed=seeds[0])[0])  # to act on next
        self.episode_lengths = np.zeros(self.num_envs, int)
        self.awaits_reset = np.zeros(self.num_envs, bool)  # the next step ignores their actions
        return self.observations

    def send(self, actions: np.ndarray, mask: np.ndarray | None = None) -> None:
        self.has_stepped = ~self.awaits_reset if mask is None else ~self.awaits_reset & mask
        self.wait_for_step: Callable[[], Any] = partial(self.env.step, self.env_actions[actions])
        if self.start_method:
            getattr(self.env, self.start_method)(self.env_actions[actions])
            self.wait_for_step = getattr(self.env, BACKGROUND_METHODS[self.start_method])

    def receive(self) -> VectorStep:
        raw_observations, rewards, terminated, truncated, info = self.wait_for_step()
        terminated = np.array(terminated, bool)
        has_ended = terminated | np.array(truncated, bool)
        observations = self.encode(raw_observations)
        is_reset = self.start_next_episodes(observations, has_ended)
        final_infos = {}
        for index in np.flatnonzero((has_ended | is_reset) & self.has_stepped).tolist():
            final_infos[index] = get_instance_info(info, index)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            ended_indices = [index for index in final_infos if has_ended[index]]
            encoder = self.template.encoder
            rows = [encoder.encode(final_infos[index]["final_obs"]) for index in ended_indices]
            if rows:
                observations = observations.replace_rows(ended_indices, encoder.stack_rows(rows))
            final_infos |= {i: final_infos[i].get("final_info", {}) for i in ended_indices}
        return VectorStep(
            observations=observations,
            rewards=np.array(rewards, float),
            terminated=terminated,
            truncated=(has_ended | is_reset) & ~terminated,
            has_stepped=self.has_stepped,
            final_infos={index: extract_numbers(item) for index, item in final_infos.items()},
        )

    def start_next_episodes(self, observed: Observations, has_ended: np.ndarray) -> np.ndarray:
        """Set the observations to act on next. Return which instances needed a call of `reset`."""
        self.episode_lengths += 1
        self.episode_lengths[has_ended | self.awaits_reset] = 0
        self.awaits_reset = has_ended & (self.autoreset_mode is AutoresetMode.NEXT_STEP)
        # Until its reset, an instance shows its previous state: a final one may have no action.
        self.observations = merge_rows(observed, self.observations, self.awaits_reset)
        is_reset: np.ndarray = has_ended & (self.autoreset_mode is AutoresetMode.DISABLED)
        is_reset |= self.episode_lengths >= self.template.max_steps
        if is_reset.any():
            initial = self.encode(self.env.reset(options={"reset_mask": is_reset})[0])
            is_reset = is_reset | ~initial.find_equal_rows(observed)  # some ignore the mask
            self.observations = merge_rows(self.observations, initial, is_reset)
            self.episode_lengths[is_reset] = 0
            self.awaits_reset[is_reset] = False
        return is_reset

    def reset_ended(self) -> Observations:
        return self.observations

    def get_attribute(self, index: int, name: str) -> Any:
        return self.env.unwrapped.get_attr(name)[index]

    def get_records(self) -> BatchRecords:
        return [None] * self.num_envs

    def replay_episodes(self, records: BatchRecords) -> Observations | None:
        return None


def merge_rows(base: Observations, other: Observations, mask: np.ndarray) -> Observations:
    indices = mask.nonzero()[0]
    return base.replace_rows(indices.tolist(), other.select_rows(indices)) if len(indices) else base


def find_start_method(env: object) -> str | None:
    """Return the method that starts a step in the background, unless `step` is overridden later."""
    for attributes in vars(env), *map(vars, type(env).__mro__):
        for name in *BACKGROUND_METHODS, "step":
            if name in attributes:
                return None if name == "step" else name
    return None


def get_autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first, because all instances of a class may share one `metadata`.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if mode is None:
        raise InputError(f"a vector environment needs metadata['autoreset_mode'], got {env}")
    return AutoresetMode(mode)


def get_instance_info(info: Any, index: int) -> dict[str, Any]:
    """Return one instance's entries, from a list of dicts or a dict of columns with `_` masks."""
    if isinstance(info, list):
        return dict(info[index])
    entries = {}
    for key, column in info.items():
        is_present = f"_{key}" not in info or info[f"_{key}"][index]
        if not is_present or str(key).startswith("_"):
            continue
        if isinstance(column, dict):
            entries[key] = get_instance_info(column, index)
        elif isinstance(column, np.ndarray | list | tuple) and index < len(column):
            entries[key] = column[index]
    return entries
