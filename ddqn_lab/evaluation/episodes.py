"""Running a policy's episodes, and their score."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ddqn import reaches_threshold
from ddqn_lab.envs.base import EnvBatch
from ddqn_lab.envs.checks import QFunction, read_spaces
from ddqn_lab.envs.factory import EnvFactory, get_goal, is_gymnasium_task, validate_instance_count
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.subprocess import SubprocessBatch
from ddqn_lab.envs.sync import SyncBatch
from ddqn_lab.envs.vector_factory import open_native_batch
from ddqn_lab.errors import DivergenceError
from ddqn_lab.runtime import (
    FINAL_STREAM,
    derive_seed,
    preserve_global_generators,
    seed_global_generators,
)

GYMNASIUM_INSTANCES = 25  # enough to amortize the forward pass
MAX_NATIVE_INSTANCES = 1000


class Episode(NamedTuple):
    total_reward: float
    q_predicted: float
    q_actual: float
    length: int
    is_cut: bool  # stopped before its end and before any time limit
    info: dict[str, float]  # the numbers in its last `info`


class Score(NamedTuple):
    return_mean: float = math.nan
    return_std: float = math.nan
    q_predicted: float = math.nan  # mean of max_a Q(s₀, a)
    q_actual: float = math.nan  # mean discounted sum of the rewards received
    episodes: int = 0
    cut: int = 0  # episodes that were stopped before their end and before any time limit
    returns: tuple[float, ...] = ()  # of each episode
    info: Mapping[str, float] = {}  # the means of the numbers in each episode's last `info`

    @property
    def standard_error(self) -> float:
        """Of `return_mean`. One episode gives no estimate."""
        return self.return_std / math.sqrt(self.episodes - 1) if self.episodes > 1 else math.nan

    def __str__(self) -> str:
        number_format = ".3g" if 0 < abs(self.return_mean) < 0.1 else ".2f"
        text = f"return {self.return_mean:{number_format}} +/- {self.return_std:{number_format}}"
        text += f" on {self.episodes} episodes"
        if self.cut:
            text += f", {self.cut} cut as endless (set `max_episode_steps=1000`, or another limit)"
        return text


def compute_score(episodes: Sequence[Episode]) -> Score:
    if not episodes:
        return Score()
    returns = np.array([episode.total_reward for episode in episodes])
    if not np.isfinite(returns).all():
        raise DivergenceError(f"returns must be finite, got {returns}")
    return Score(
        return_mean=float(returns.mean()),
        return_std=float(returns.std()),
        q_predicted=fmean(episode.q_predicted for episode in episodes),
        q_actual=fmean(episode.q_actual for episode in episodes),
        episodes=len(episodes),
        cut=sum(episode.is_cut for episode in episodes),
        returns=tuple(returns.tolist()),
        info=average_infos(episode.info for episode in episodes),
    )


def average_infos(infos: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each key, over the episodes that have it."""
    columns = defaultdict(list)
    for info in infos:
        for key, value in info.items():
            columns[key].append(value)
    return {key: sum(values) / len(values) for key, values in columns.items()}


def count_steps(episodes: Sequence[Episode]) -> int:
    return sum(episode.length for episode in episodes)


class Evaluator:
    """Runs greedy episodes in new instances from `factory`, which training never steps.

    It has no state between calls: each call reseeds the instances, and runs consecutive episodes.
    """

    def __init__(self, factory: EnvFactory, validate: Callable[[EnvInstance], None]) -> None:
        self.factory = factory
        self.config = factory.config
        self.validate = validate  # raises if the policy does not fit an instance's spaces
        self.instance = factory.create_instance()
        self.goal = get_goal(factory, self.instance)
        self.is_inexpensive = is_gymnasium_task(self.instance)
        self.batch = self.open_batch()

    def open_batch(self) -> EnvBatch:
        """Use one instance, unless the user or Gymnasium guarantees that more give the same."""
        config = self.config
        count = min(config.eval_envs or 1, config.eval_episodes)
        if config.eval_envs is None and self.is_inexpensive:
            spec = self.instance.env.unwrapped.spec
            is_modified = self.factory.make_env or config.env_kwargs
            if spec and spec.vector_entry_point and not is_modified:
                self.instance.read_spaces()
                count = min(max(config.eval_episodes, config.row_episodes), MAX_NATIVE_INSTANCES)
                return open_native_batch(self.factory, self.instance, count, None)
            count = min(GYMNASIUM_INSTANCES, config.eval_episodes)
        validate_instance_count("eval_envs", count)
        if config.vectorization_mode == "async" and config.eval_envs and count > 1:
            read_spaces(self.instance)
            return SubprocessBatch(self.factory, self.instance, count, FINAL_STREAM)
        others = [self.factory.create_instance() for _ in range(count - 1)]
        return SyncBatch([self.instance, *others])

    def run_episodes(
        self,
        q: QFunction,
        stream: Sequence[int],
        counts: Sequence[int],
        max_steps: float = math.inf,
        should_stop: Callable[[Sequence[Episode]], bool] = lambda _: False,
    ) -> list[Episode]:
        """Run the episodes of `stream` up to each of `counts`, until `should_stop` or `max_steps`.

        An episode that is cut below the goal also ends them, because more would be as long.
        """
        episodes: list[Episode] = []
        num_envs = self.batch.num_envs
        keys = self.config.seed, *stream
        seeds: list[int | None] = [derive_seed(*keys, index) for index in range(num_envs)]
        with preserve_global_generators(self.config.device):
            seed_global_generators(derive_seed(*keys), self.config.device)
            while len(episodes) < counts[-1] and max_steps > 0:
                count = next(count for count in counts if count > len(episodes))
                size = int(min(count - len(episodes), num_envs, max_steps))
                new = self.run_batch(q, seeds, size, max_steps)
                seeds[:size] = [None] * size  # a seed may rewind the environment's data
                episodes += new
                max_steps -= count_steps(new)
                if any(map(self.is_cut_below_goal, new)) or should_stop(episodes):
                    break
        return episodes

    def is_cut_below_goal(self, episode: Episode) -> bool:
        return episode.is_cut and not reaches_threshold(episode.total_reward, self.goal)

    def has_run_out_of_steps(self, episodes: Sequence[Episode]) -> bool:
        """Return whether `max_steps` cut an episode, whose return may then be too high."""
        return any(item.is_cut and item.length < self.instance.max_steps for item in episodes)

    def run_batch(
        self, q: QFunction, seeds: Sequence[int | None], size: int, max_steps: float
    ) -> list[Episode]:
        """Run an episode in each of the first `size` instances, for `max_steps` steps in all.

        All run to their end: taking the first to finish would favor short episodes.
        """
        is_active = np.arange(self.batch.num_envs) < size
        observations = self.batch.reset(seeds, is_active)
        self.validate(self.batch.template)
        returns, q_actual, lengths = np.zeros((3, self.batch.num_envs))
        actions = np.zeros(self.batch.num_envs, int)
        infos: dict[int, dict[str, float]] = {}  # of the episodes that have ended
        is_terminal = np.zeros(self.batch.num_envs, bool)
        discount = 1.0
        while 0 < (active_count := np.count_nonzero(is_active)) <= max_steps:
            values = q(observations.select_rows(is_active))  # (active instances, A)
            if not lengths[0]:
                q_predicted = values.max(axis=1).tolist()
            actions[is_active] = values.argmax(axis=1)
            self.batch.send(actions, is_active)
            observations, rewards, terminated, truncated, _, final_infos = self.batch.receive()
            rewards = np.where(is_active, rewards, 0)
            returns += rewards
            q_actual += discount * rewards
            lengths += is_active
            discount *= self.config.gamma
            max_steps -= active_count
            if final_infos:
                infos |= final_infos
                is_terminal |= terminated & is_active
                is_active = is_active & ~terminated & ~truncated
        template = self.batch.template
        is_endless = (lengths == template.max_steps) & ~is_terminal & (not template.time_limit)
        is_cut = (is_active | is_endless).tolist()
        totals = zip(returns.tolist(), q_predicted, q_actual.tolist(), strict=False)
        return [
            Episode(*total, int(lengths[i]), is_cut[i], infos.get(i, {}))
            for i, total in enumerate(totals)
        ]

    def run_final_episodes(
        self,
        q: QFunction,
        max_steps: float = math.inf,
        should_stop: Callable[[Sequence[Episode]], bool] = lambda _: False,
    ) -> list[Episode]:
        """Use new instances, because an environment may carry state from episode to episode."""
        evaluator = self if self.is_inexpensive else Evaluator(self.factory, self.validate)
        counts = [self.config.eval_episodes]
        episodes = evaluator.run_episodes(q, [FINAL_STREAM], counts, max_steps, should_stop)
        if evaluator is not self:
            evaluator.batch.close()
        return episodes
