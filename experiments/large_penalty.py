"""A grid whose penalty for an illegal move does not change the optimal policy."""

from typing import Any

import gymnasium as gym
import numpy as np

SIZE = 5
MOVES = (0, 1), (1, 0), (0, -1), (-1, 0)
OPTIMAL_RETURN = 3  # seven moves at −1, and a last one at +10


class GridEnv(gym.Env[np.int64, np.int64]):
    """Go from one corner to the opposite one. A move off the grid costs `penalty`."""

    observation_space = gym.spaces.Discrete(SIZE * SIZE)
    action_space = gym.spaces.Discrete(len(MOVES))

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.cell = 0
        return self.cell, {}

    def step(self, action: np.int64) -> Any:
        row, column = np.add(divmod(self.cell, SIZE), MOVES[action])
        if not (0 <= row < SIZE and 0 <= column < SIZE):
            return self.cell, -self.penalty, False, False, {}
        self.cell = int(row * SIZE + column)
        terminated = self.cell == SIZE * SIZE - 1
        return self.cell, 10 if terminated else -1, terminated, False, {}


def make_grid_env(penalty: float) -> gym.Env[Any, Any]:
    return gym.wrappers.TimeLimit(GridEnv(penalty), max_episode_steps=50)
