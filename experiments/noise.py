"""An environment in which every action is worth exactly 0, so that any value above 0 is bias."""

from typing import Any

import gymnasium as gym
import numpy as np


class NoiseEnv(gym.Env[np.ndarray, np.int64]):
    """States are random points, and all 10 actions pay standard normal noise. Nothing terminates.

    No state recurs, so the network cannot average the noise away by revisiting it.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (8,))
        self.action_space = gym.spaces.Discrete(10)

    def draw_state(self) -> np.ndarray:
        return self.np_random.uniform(-1, 1, 8).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.draw_state(), {}

    def step(self, action: np.int64) -> Any:
        return self.draw_state(), self.np_random.normal(), False, False, {}


gym.register("Noise-v0", f"{__name__}:NoiseEnv", max_episode_steps=200)
