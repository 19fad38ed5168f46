"""A control task whose observations have a large offset: temperatures in kelvin."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

SETPOINT = 294.0  # kelvin
LOSS_RATE = 0.04  # per step, of the difference between indoors and outdoors
HEATING_RATES = 0.0, 0.6, 1.2  # kelvin per step, by action


class HeatPumpEnv(gym.Env[np.ndarray, np.int64]):
    """Keep a room at `SETPOINT` for 96 steps, while the outdoor temperature cycles."""

    observation_space = gym.spaces.Box(200, 400, (2,))  # indoor and outdoor temperature
    action_space = gym.spaces.Discrete(len(HEATING_RATES))

    def get_observation(self) -> np.ndarray:
        self.outdoor = 280 + 5 * math.sin(2 * math.pi * self.time / 96)
        return np.array([self.indoor, self.outdoor], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = int(self.np_random.integers(96))
        self.indoor = SETPOINT + self.np_random.uniform(-1, 1)
        return self.get_observation(), {}

    def step(self, action: np.int64) -> Any:
        heat_loss = LOSS_RATE * (self.indoor - self.outdoor)
        self.indoor += HEATING_RATES[action] - heat_loss + self.np_random.normal(0, 0.05)
        self.time += 1
        return self.get_observation(), -abs(self.indoor - SETPOINT), False, False, {}


gym.register("HeatPump-v0", f"{__name__}:HeatPumpEnv", max_episode_steps=96)
