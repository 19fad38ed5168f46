"""Action masks, which the default network reads from the observation."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, MultiBinary

from ddqn_lab.envs.instance import Env, EnvInstance
from ddqn_lab.envs.spaces import MASK_KEY
from ddqn_lab.errors import InputError


class ActionMaskWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Observes {"action_mask": mask, "observation": observation}, so that replay stores the mask.

    The mask is `info["action_mask"]`, or else the result of the environment's `action_masks()`.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        mask_space = MultiBinary(gym.spaces.flatdim(env.action_space))
        self.observation_space = Dict({MASK_KEY: mask_space, "observation": env.observation_space})

    def add_mask(self, observation: Any, info: dict[str, Any], is_terminal: bool = False) -> Any:
        if MASK_KEY in info:
            mask = info[MASK_KEY]
        elif is_terminal:  # no action follows, so the environment need not have a mask
            mask = np.ones(gym.spaces.flatdim(self.action_space))
        elif self.env.has_wrapper_attr("action_masks"):
            mask = self.env.get_wrapper_attr("action_masks")()
        else:
            raise InputError(f"{self.env} must have info[{MASK_KEY!r}] or action_masks()")
        return {MASK_KEY: np.not_equal(mask, 0).astype(np.int8), "observation": observation}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.add_mask(observation, info), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.add_mask(observation, info, terminated), reward, terminated, truncated, info


def has_unused_mask(instance: EnvInstance) -> bool:
    """Return whether `instance`, which has been reset, offers a mask that it does not observe."""
    has_mask = MASK_KEY in instance.initial_info or instance.env.has_wrapper_attr("action_masks")
    return has_mask and not instance.encoder.find_action_mask()
