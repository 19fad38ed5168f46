"""Greedy episodes: the score of a network, and its policy."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from torch import nn

from ddqn import reaches_threshold
from ddqn_lab.config import Config
from ddqn_lab.env_batches import create_env_batch
from ddqn_lab.envs import (
    DiscreteEnvAdapter,
    EnvFactory,
    MakeEnv,
    get_reward_threshold,
    is_gymnasium_task,
)
from ddqn_lab.errors import DivergenceError, InputError
from ddqn_lab.networks import NetworkMetadata, QFunction, compute_q_values, get_metadata, q_values
from ddqn_lab.runtime import configure_torch

PERIODIC_STREAM, FINAL_STREAM, SELECTION_STREAM = 1, 2, 4  # independent of training, and each other


class Episode(NamedTuple):
    total_reward: float
    q_predicted: float
    q_actual: float
    length: int
    is_cut: bool


class Score(NamedTuple):
    return_mean: float = math.nan
    return_std: float = math.nan
    q_predicted: float = math.nan  # mean of max_a Q(s₀, a)
    q_actual: float = math.nan  # mean discounted return
    episodes: int = 0
    cut: int = 0  # episodes that were stopped before their end and before any time limit

    @property
    def standard_error(self) -> float:
        return self.return_std / math.sqrt(self.episodes)

    def __str__(self) -> str:
        number_format = ".3g" if 0 < abs(self.return_mean) < 0.1 else ".2f"
        text = f"return {self.return_mean:{number_format}} +/- {self.return_std:{number_format}}"
        text += f" on {self.episodes} episodes"
        if self.cut:
            text += f", {self.cut} cut as endless (set --max-episode-steps)"
        return text


def compute_score(episodes: Sequence[Episode]) -> Score:
    if not episodes:
        return Score()
    returns, q_predicted, q_actual, _, is_cut = np.transpose(episodes)
    if not np.isfinite(returns).all():
        raise DivergenceError(f"returns must be finite, got {returns}")
    statistics = returns.mean(), returns.std(), q_predicted.mean(), q_actual.mean()
    return Score._make([*map(float, statistics), len(episodes), int(is_cut.sum())])


class Evaluator:
    """Runs greedy episodes in new instances from `factory`, which training never steps."""

    def __init__(self, factory: EnvFactory, metadata: NetworkMetadata, stream: int) -> None:
        self.config = factory.config
        self.env = factory.create_env()
        self.goal = get_reward_threshold(factory, self.env)
        self.is_inexpensive = is_gymnasium_task(self.env)
        self.batch = create_env_batch(factory, self.env, metadata)
        self.seed(stream)

    def seed(self, stream: int) -> None:
        self.batch.seed(np.random.default_rng([self.config.seed, stream]))

    def run_batch(self, q: QFunction, count: int, max_steps: float = math.inf) -> list[Episode]:
        """Run up to `count` episodes side by side, and cut each after `max_steps`.

        All run to their end: taking the first to finish would favor short episodes.
        """
        count = min(count, self.batch.size)
        values = q(self.batch.reset(count))  # (active instances, A)
        q_predicted = values.max(axis=1)
        returns, q_actual, lengths, is_cut = np.zeros((4, count))
        active = np.arange(count)
        for length in itertools.count(1):
            step = self.batch.step(active, values.argmax(axis=1))
            returns[active] += step.rewards
            q_actual[active] += self.config.gamma ** (length - 1) * step.rewards.astype(float)
            has_ended = step.terminated | step.truncated
            is_timeout = length >= max_steps
            if not is_timeout and not has_ended.any():
                values = q(step.inputs)
                continue
            lengths[active] = length
            is_cut[active] = step.is_cut | (is_timeout & ~has_ended)
            is_running = ~has_ended & ~np.bool(is_timeout)
            active = active[is_running]
            if not len(active):
                break
            values = q(step.inputs[is_running])
        columns = returns, q_predicted, q_actual, lengths.astype(int), is_cut.astype(bool)
        return list(map(Episode, *(column.tolist() for column in columns), strict=True))

    def is_cut_below_goal(self, episodes: Sequence[Episode]) -> bool:
        """More episodes of such a policy would be as long, and could not show it to be good."""
        return any(
            episode.is_cut and not reaches_threshold(episode.total_reward, self.goal)
            for episode in episodes
        )

    def run_episodes(self, q: QFunction, count: int, max_steps: float = math.inf) -> list[Episode]:
        episodes: list[Episode] = []
        while len(episodes) < count:
            batch = self.run_batch(q, count - len(episodes), max_steps)
            episodes += batch
            if self.is_cut_below_goal(batch):
                break
        return episodes


def compute_final_score(factory: EnvFactory, metadata: NetworkMetadata, q: QFunction) -> Score:
    """Score `q` on episodes that had no part in selecting it.

    The instances are new, because an environment may carry state from one episode to the next.
    """
    evaluator = Evaluator(factory, metadata, FINAL_STREAM)
    return compute_score(evaluator.run_episodes(q, factory.config.eval_episodes))


def evaluate(network: nn.Module, config: Config, make_env: MakeEnv = None) -> Score:
    """Score `network` on the episodes that `train` uses for its final score."""
    metadata = get_metadata(network)
    if metadata.is_from_factory and not make_env and config.env in ("", Config.env):
        raise InputError("the network was trained on a factory, got make_env=None; pass make_env")
    factory = EnvFactory(config, make_env, metadata.preprocessing_version)
    with configure_torch(config), factory:
        return compute_final_score(factory, metadata, partial(compute_q_values, network.eval()))


def policy(network: nn.Module, env: gym.Env[Any, Any]) -> Callable[[Any], np.integer]:
    """Return the greedy policy, from an observation of `env` to an action that `env` accepts."""
    metadata = get_metadata(network.eval())
    adapter = DiscreteEnvAdapter(env, preprocessing_version=metadata.preprocessing_version)
    device = str(next(network.parameters()).device)

    def select_action(observation: Any) -> np.integer:
        if not adapter.actions:  # by now the caller has reset `env`, so its spaces are final
            adapter.read_spaces()
        metadata.validate_env(adapter)
        values = q_values(network, [adapter.encoder.encode(observation)], device)
        return adapter.actions[int(values.argmax())]

    return select_action
