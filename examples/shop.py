"""Inventory control, as a template for a custom environment.

Nothing is scaled: stock is in items and profit in dollars. It takes the lab's flags.
"""

import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import ddqn_lab as lab

ORDER_SIZES = 0, 100, 200, 300, 400, 500  # items, by action
MAX_STOCK = 1000
PRICE = 50  # dollars per item sold
UNIT_COST = 30  # per item ordered
HOLDING_COST = 2  # per item and night
DELIVERY_COST = 1000  # per order


class Shop(gym.Env[np.ndarray, np.int64]):
    """Each day an order is placed, which arrives two days later. Unmet demand is lost."""

    def __init__(self, demand: float = 150) -> None:  # set it with --env-kwargs demand=200
        self.demand = demand
        # The stock, what arrives tomorrow, and what arrives the day after.
        self.observation_space = gym.spaces.Box(0, MAX_STOCK, (3,))
        self.action_space = gym.spaces.Discrete(len(ORDER_SIZES))

    def get_observation(self) -> np.ndarray:
        return np.array([self.stock, *self.in_transit], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)  # seeds np_random, from which all randomness must come
        self.stock = int(self.np_random.integers(200, 500))
        self.in_transit = [0, 0]
        return self.get_observation(), {}

    def step(self, action: np.int64) -> Any:
        order = ORDER_SIZES[action]
        self.stock = min(self.stock + self.in_transit.pop(0), MAX_STOCK)
        self.in_transit.append(order)
        sold = min(self.stock, int(self.np_random.gamma(9, self.demand / 9)))
        self.stock -= sold
        cost = UNIT_COST * order + HOLDING_COST * self.stock + DELIVERY_COST * (order > 0)
        profit = PRICE * sold - cost
        return self.get_observation(), profit, False, False, {}  # only the time limit ends it


gym.register("Shop-v0", f"{__name__}:Shop", max_episode_steps=60)

if __name__ == "__main__":
    lab.main(recipe=lab.PRESETS["fast"] | dict(env="Shop-v0", steps=50_000))
