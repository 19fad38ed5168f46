"""Seven tasks of the kinds that users bring, each with a step budget and two known returns."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.wrappers import TimeLimit, TransformObservation


class Task(NamedTuple):
    make_env: Callable[[], gym.Env[Any, Any]]
    steps: int
    baseline_return: float  # of the better of random actions and the best constant action
    reference_return: float  # of the optimal policy, or of a good heuristic

    def normalize_return(self, mean_return: float) -> float:
        return (mean_return - self.baseline_return) / (self.reference_return - self.baseline_return)


class SimpleEnv(gym.Env[Any, Any]):
    """A subclass defines `start_episode`, `apply_action` and `get_observation`."""

    start_episode: Callable[[], None]
    apply_action: Callable[[int], tuple[float, bool]]  # returns the reward and `terminated`
    get_observation: Callable[[], Any]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = 0
        self.start_episode()
        return self.get_observation(), {}

    def step(self, action: Any) -> Any:
        reward, terminated = self.apply_action(int(action))
        self.time += 1
        return self.get_observation(), float(reward), bool(terminated), False, {}


def make_vector(*values: Any) -> np.ndarray:
    return np.array(values, np.float32)


class PricingEnv(SimpleEnv):
    """Many actions: one of 500 prices. The best is half of the observed reservation price."""

    observation_space = Box(200, 500, (1,))
    action_space = Discrete(500)

    def start_episode(self) -> None:
        self.reservation_price = self.np_random.uniform(200, 500)

    def get_observation(self) -> np.ndarray:
        return make_vector(self.reservation_price)

    def apply_action(self, action: int) -> tuple[float, bool]:
        price = action + 1
        revenue = price * max(0, 1 - price / self.reservation_price)
        self.start_episode()
        return revenue, False


class NimEnv(SimpleEnv):
    """A counter as one float. Each side takes 1 to 3 coins, and the last coin loses."""

    observation_space = Box(0, 100, (1,))
    action_space = Discrete(3)

    def start_episode(self) -> None:
        self.coin_count = int(self.np_random.integers(60, 101))

    def get_observation(self) -> np.ndarray:
        return make_vector(max(0, self.coin_count))

    def apply_action(self, action: int) -> tuple[float, bool]:
        self.coin_count -= action + 1
        if self.coin_count <= 0:
            return -1, True
        self.coin_count -= int(self.np_random.integers(1, 4))  # the opponent is random
        has_won = self.coin_count <= 0
        return has_won, has_won


class AlarmEnv(SimpleEnv):
    """Rare inputs: 5% of the readings show level 1 or 2, and reward the action level − 1."""

    observation_space = Box(-1, 3, (1,))
    action_space = Discrete(2)

    def start_episode(self) -> None:
        self.level = self.np_random.choice(3, p=[0.95, 0.025, 0.025])

    def get_observation(self) -> np.ndarray:
        return make_vector(self.level + self.np_random.normal(0, 0.01))

    def apply_action(self, action: int) -> tuple[float, bool]:
        is_correct = action == self.level - 1
        self.start_episode()
        return is_correct, False


class BatteryEnv(SimpleEnv):
    """A long horizon: discharge, hold or charge, at each of a day's 96 prices."""

    observation_space = Box(-1, 50, (4,))
    action_space = Discrete(3)

    def start_episode(self) -> None:
        self.charge = 0

    def get_observation(self) -> np.ndarray:
        angle = 2 * np.pi * self.time / 96
        self.price = 30 - 15 * np.cos(angle)
        return make_vector(self.charge, self.price, np.sin(angle), np.cos(angle))

    def apply_action(self, action: int) -> tuple[float, bool]:
        change = min(16, max(0, self.charge + action - 1)) - self.charge
        self.charge += change
        return -change * self.price * (0.9 if change < 0 else 1), False


class SchedulingEnv(SimpleEnv):
    """An action mask: order 10 jobs to minimize their weighted tardiness."""

    observation_space = Dict(action_mask=MultiBinary(10), jobs=Box(-200, 200, (10, 3)))
    action_space = Discrete(10)

    def start_episode(self) -> None:
        self.jobs = self.np_random.integers([1, 1, 5], [11, 6, 40], (10, 3))  # time, weight, due
        self.is_pending = np.ones(10, np.int8)

    def get_observation(self) -> dict[str, np.ndarray]:
        jobs = (self.jobs * self.is_pending[:, None]).astype(np.float32)
        return {"action_mask": self.is_pending.copy(), "jobs": jobs}

    def apply_action(self, action: int) -> tuple[float, bool]:
        assert self.is_pending[action], f"action={action} is masked"
        duration, weight, _ = self.jobs[action]
        self.jobs[:, 2] -= duration
        self.is_pending[action] = 0
        return float(weight) * min(0.0, float(self.jobs[action, 2])), not self.is_pending.any()


class GoalGridEnv(SimpleEnv):
    """A sparse reward: reach a random cell of an 8 × 8 grid. A wall blocks a move."""

    observation_space = Box(0, 7, (4,), np.int64)
    action_space = Discrete(4)
    MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def start_episode(self) -> None:
        cells = self.np_random.choice(64, 2, replace=False)
        self.position, self.goal = np.transpose(np.divmod(cells, 8))

    def get_observation(self) -> np.ndarray:
        return np.concatenate([self.position, self.goal])

    def apply_action(self, action: int) -> tuple[float, bool]:
        self.position = np.clip(self.position + self.MOVES[action], 0, 7)
        is_at_goal = (self.position == self.goal).all()
        return is_at_goal, is_at_goal


def make_minigrid_env() -> Any:
    env: Any = gym.make("minigrid:MiniGrid-Empty-Random-6x6-v0")
    return TransformObservation(env, itemgetter("image"), env.observation_space["image"])


ORDINARY_TASKS = {
    "Pricing": Task(lambda: TimeLimit(PricingEnv(), 20), 50_000, 1644, 1759),
    "Nim": Task(NimEnv, 50_000, 0, 1),
    "Alarm": Task(lambda: TimeLimit(AlarmEnv(), 100), 20_000, 2.6, 5.25),
    "Battery": Task(lambda: TimeLimit(BatteryEnv(), 288), 50_000, 0, 1135),
    "Goal grid": Task(lambda: TimeLimit(GoalGridEnv(), 30), 30_000, 0.18, 1),
    "MiniGrid": Task(make_minigrid_env, 30_000, 0.32, 0.97),
    "Scheduling": Task(SchedulingEnv, 50_000, -402, -165),  # the apparent tardiness cost rule
}
