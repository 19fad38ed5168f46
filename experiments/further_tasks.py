"""Twelve more tasks, in six pairs of one kind. The first of each pair was used for tuning.

Each environment's `select_reference_action` is an optimal policy or a good heuristic.
"""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.wrappers import TimeLimit
from ordinary_tasks import SimpleEnv, Task, make_vector

# Many actions


class NewsvendorEnv(SimpleEnv):
    """Order 0 to 199 items for a noisy demand. An item costs 4, and sells for 10."""

    observation_space = Box(20, 150, (1,))
    action_space = Discrete(200)

    def start_episode(self) -> None:
        self.forecast = self.np_random.uniform(20, 150)

    def get_observation(self) -> np.ndarray:
        return make_vector(self.forecast)

    def apply_action(self, action: int) -> tuple[float, bool]:
        demand = self.forecast * self.np_random.uniform(0.8, 1.2)
        self.start_episode()
        return 10 * min(action, demand) - 4 * action, self.time == 9

    def select_reference_action(self) -> int:
        return round(1.04 * self.forecast)  # the demand's 60th percentile


class RecommenderEnv(SimpleEnv):
    """Show one of 50 unordered items. The reward is its noisy match with the user's 5 features."""

    observation_space = Box(-np.inf, np.inf, (5,))
    action_space = Discrete(50)
    ITEMS = np.random.default_rng(0).normal(size=(50, 5))

    def start_episode(self) -> None:
        self.user = self.np_random.normal(size=5)

    def get_observation(self) -> np.ndarray:
        return make_vector(*self.user)

    def apply_action(self, action: int) -> tuple[float, bool]:
        rating = self.np_random.normal(self.ITEMS[action] @ self.user, 2)
        self.start_episode()
        return rating, self.time == 9

    def select_reference_action(self) -> int:
        return int((self.ITEMS @ self.user).argmax())


# Exact counts


class ChangeEnv(SimpleEnv):
    """Pay 20 to 60 exactly, with coins of 3, 5 and 11. Overpaying loses."""

    observation_space = Box(-11, 60, (1,))
    action_space = Discrete(3)
    COINS = 3, 5, 11

    def start_episode(self) -> None:
        self.debt = int(self.np_random.integers(20, 61))

    def get_observation(self) -> np.ndarray:
        return make_vector(self.debt)

    def apply_action(self, action: int) -> tuple[float, bool]:
        self.debt -= self.COINS[action]
        return self.debt == 0, self.debt <= 0

    def select_reference_action(self) -> int:
        remainders = [self.debt - coin for coin in self.COINS]
        return [debt >= 0 and debt not in (1, 2, 4, 7) for debt in remainders].index(True)


class WeekdayEnv(SimpleEnv):
    """Open a shop or not, given only the day of the month. It pays except on days 6 and 7 of 7."""

    observation_space = Box(0, 28, (1,))
    action_space = Discrete(2)

    def start_episode(self) -> None:
        pass

    def get_observation(self) -> np.ndarray:
        return make_vector(self.time)

    def apply_action(self, action: int) -> tuple[float, bool]:
        mean_profit = 100 if self.time % 7 < 5 else -150
        return action * self.np_random.normal(mean_profit, 50), self.time == 27

    def select_reference_action(self) -> int:
        return self.time % 7 < 5


# Rare inputs


class FraudEnv(SimpleEnv):
    """Block a payment or not. 3% are frauds, which show in one of 5 heavy-tailed features."""

    observation_space = Box(0, np.inf, (5,))
    action_space = Discrete(2)

    def start_episode(self) -> None:
        self.is_fraud = self.np_random.random() < 0.03

    def get_observation(self) -> np.ndarray:
        features = self.np_random.lognormal(3, [1, 2, 0.3, 1, 1])
        features[2] *= 8 if self.is_fraud else 1
        return make_vector(*features)

    def apply_action(self, action: int) -> tuple[float, bool]:
        reward = 0 if action else -20 if self.is_fraud else 1
        self.start_episode()
        return reward, self.time == 49

    def select_reference_action(self) -> int:
        return self.is_fraud


class MaintenanceEnv(SimpleEnv):
    """A rare fault raises the vibration or the heat. The right one of two repairs removes it."""

    observation_space = Box(0, np.inf, (3,))
    action_space = Discrete(3)

    def start_episode(self) -> None:
        self.fault = 0

    def get_observation(self) -> np.ndarray:
        means = 0.02 + 0.01 * (self.fault == 1), 350 + 8 * (self.fault == 2), 1500
        return make_vector(*self.np_random.normal(means, [0.001, 1, 100]))

    def apply_action(self, action: int) -> tuple[float, bool]:
        reward = -5 if action else -2 if self.fault else 0
        if action == self.fault:
            self.fault = self.np_random.choice(3, p=[0.98, 0.01, 0.01])
        return reward, self.time == 99

    def select_reference_action(self) -> int:
        return self.fault


# Long horizons


class ReservoirEnv(SimpleEnv):
    """Release water or not. It sells for more in the dry half of a 100-step year."""

    observation_space = Box(0, 30_000, (2,))
    action_space = Discrete(2)

    def start_episode(self) -> None:
        self.volume = 0.0

    def get_observation(self) -> np.ndarray:
        return make_vector(self.volume, self.time)

    def apply_action(self, action: int) -> tuple[float, bool]:
        is_dry = self.time >= 50
        release = min(self.volume, 1000 * action)
        inflow = 0 if is_dry else self.np_random.uniform(400, 1200)
        self.volume = min(30_000, self.volume - release + inflow)
        return release * (0.3 if is_dry else 0.1), self.time == 99

    def select_reference_action(self) -> int:
        return self.time >= 50 or self.volume > 29_000


class FisheryEnv(SimpleEnv):
    """Catch 0 to 20% of a stock that grows logistically, for 150 seasons."""

    observation_space = Box(0, 2e6, (1,))
    action_space = Discrete(5)

    def start_episode(self) -> None:
        self.stock = self.np_random.uniform(1e5, 9e5)

    def get_observation(self) -> np.ndarray:
        return make_vector(self.stock)

    def apply_action(self, action: int) -> tuple[float, bool]:
        catch = 0.05 * action * self.stock
        growth = self.np_random.uniform(0, 0.12) * self.stock * (1 - self.stock / 1e6)
        self.stock += growth - catch
        return catch, False

    def select_reference_action(self) -> int:
        return int(np.clip(math.ceil((1 - 4.8e5 / self.stock) / 0.05), 0, 4))


# Sparse rewards


class KeyDoorEnv(SimpleEnv):
    """Fetch a key from a random cell of a 5 × 5 grid, and then reach the corner (0, 0)."""

    observation_space = Box(0, 4, (5,))
    action_space = Discrete(4)
    MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def start_episode(self) -> None:
        cells = 1 + self.np_random.choice(24, 2, replace=False)
        self.position, self.key = np.transpose(np.divmod(cells, 5))
        self.has_key = False

    def get_observation(self) -> np.ndarray:
        return make_vector(*self.position, *self.key, self.has_key)

    def apply_action(self, action: int) -> tuple[float, bool]:
        self.position = np.clip(self.position + self.MOVES[action], 0, 4)
        self.has_key |= (self.position == self.key).all()
        has_left = self.has_key and not self.position.any()
        return has_left, has_left

    def select_reference_action(self) -> int:
        target = 0 if self.has_key else self.key
        return int(abs(self.position + self.MOVES - target).sum(axis=1).argmin())


class BitFlipEnv(SimpleEnv):
    """Flip one of 6 bits at a time, until they equal a random pattern."""

    observation_space = Dict(bits=MultiBinary(6), pattern=MultiBinary(6))
    action_space = Discrete(6)

    def start_episode(self) -> None:
        numbers = self.np_random.choice(64, (2, 1), replace=False)
        self.bits, self.pattern = (numbers >> np.arange(6) & 1).astype(np.int8)

    def get_observation(self) -> dict[str, np.ndarray]:
        return {"bits": self.bits.copy(), "pattern": self.pattern}

    def apply_action(self, action: int) -> tuple[float, bool]:
        self.bits[action] ^= 1
        is_equal = (self.bits == self.pattern).all()
        return is_equal, is_equal

    def select_reference_action(self) -> int:
        return int((self.bits != self.pattern).argmax())


# Action masks


class KnapsackEnv(SimpleEnv):
    """Pack some of 8 items, each with a weight and a value, into a capacity of 30."""

    observation_space = Dict(
        action_mask=MultiBinary(8), capacity=Box(0, 30, (1,)), items=Box(0, 100, (8, 2))
    )
    action_space = Discrete(8)

    def start_episode(self) -> None:
        self.items = self.np_random.uniform([3, 10], [15, 100], (8, 2)).astype(np.float32)
        self.capacity = 30.0
        self.is_legal = np.ones(8, np.int8)

    def get_observation(self) -> dict[str, np.ndarray]:
        capacity = make_vector(self.capacity)
        return {"action_mask": self.is_legal.copy(), "capacity": capacity, "items": self.items}

    def apply_action(self, action: int) -> tuple[float, bool]:
        assert self.is_legal[action], f"action={action} is masked"
        weight, value = self.items[action].tolist()
        self.capacity -= weight
        self.is_legal[action] = 0
        self.is_legal &= self.items[:, 0] <= self.capacity
        return value, not self.is_legal.any()

    def select_reference_action(self) -> int:
        return int((self.is_legal * self.items[:, 1] / self.items[:, 0]).argmax())


class DispatchEnv(SimpleEnv):
    """Send each job to one of 5 servers that is online. The cost is the job's completion time."""

    observation_space = Dict(action_mask=MultiBinary(5), work=Box(0, np.inf, (6,)))
    action_space = Discrete(5)
    SPEEDS = np.array([1, 1, 2, 2, 4])

    def start_episode(self) -> None:
        self.backlogs = np.zeros(5)

    def get_observation(self) -> dict[str, Any]:
        self.job_size = self.np_random.exponential(7)
        self.is_online = (self.np_random.permutation(5) > 0).astype(np.int8)
        return {"action_mask": self.is_online, "work": make_vector(*self.backlogs, self.job_size)}

    def apply_action(self, action: int) -> tuple[float, bool]:
        assert self.is_online[action], f"action={action} is masked"
        self.backlogs[action] += self.job_size
        seconds = self.backlogs[action] / self.SPEEDS[action]
        self.backlogs = np.maximum(0, self.backlogs - self.SPEEDS)
        return -seconds, False

    def select_reference_action(self) -> int:
        seconds = (self.backlogs + self.job_size) / self.SPEEDS
        return int(np.where(self.is_online, seconds, np.inf).argmin())


# The returns are means over 1,000 episodes.
TUNING_TASKS = {
    "Newsvendor": Task(NewsvendorEnv, 50_000, 3522, 4715),
    "Change": Task(ChangeEnv, 30_000, 0.34, 1),
    "Fraud": Task(FraudEnv, 20_000, 19.3, 48.5),
    "Reservoir": Task(ReservoirEnv, 50_000, 7132, 9864),
    "Key and door": Task(lambda: TimeLimit(KeyDoorEnv(), 25), 50_000, 0.07, 1),
    "Knapsack": Task(KnapsackEnv, 50_000, 189, 263),
}
HELD_OUT_TASKS = {
    "Recommender": Task(RecommenderEnv, 50_000, 0.1, 48.8),
    "Weekday": Task(WeekdayEnv, 20_000, 807, 2010),
    "Maintenance": Task(MaintenanceEnv, 30_000, -114.8, -10.1),
    "Fishery": Task(lambda: TimeLimit(FisheryEnv(), 150), 50_000, 1_922_000, 2_241_000),
    "Bit flip": Task(lambda: TimeLimit(BitFlipEnv(), 8), 30_000, 0.1, 1),
    "Dispatch": Task(lambda: TimeLimit(DispatchEnv(), 50), 50_000, -585, -165),
}
