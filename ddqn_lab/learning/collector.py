"""Acting: the reference's collector with action masks, n-step returns and episode statistics."""

import math
from typing import Any

import numpy as np
from torch import nn

import ddqn
from ddqn import Transition
from ddqn_lab.config import Config
from ddqn_lab.envs.base import EnvBatch
from ddqn_lab.envs.spaces import Observations, State, stack_states
from ddqn_lab.errors import InputError
from ddqn_lab.learning.networks import compute_q_values
from ddqn_lab.learning.replay import NStepAccumulator, TransitionSink
from ddqn_lab.runtime import RngScope


class Collector(ddqn.Collector):
    """Steps an `EnvBatch`. If the batch is concurrent, the next update runs during its step."""

    config: Config
    envs: EnvBatch  # type: ignore[assignment]

    def __init__(self, config: Config, envs: EnvBatch, rng: np.random.Generator) -> None:
        self.config = config
        self.envs = envs
        self.rng = rng
        self.steps = 0
        self.observations = self.reset_with_new_seeds()  # on which the next actions are taken
        self.rng_scope = RngScope(config.seed + 2**30, config.device)  # distinct from the agent's
        self.accumulators = [NStepAccumulator(config.n_step) for _ in range(envs.num_envs)]
        self.queued_actions: list[list[int]] = [[] for _ in range(envs.num_envs)]
        self.running_returns = [0.0] * envs.num_envs  # of each instance's current episode
        self.returns: list[float] = []  # of the episodes that ended since `pop_episodes`
        self.final_infos: list[dict[str, float]] = []  # of those whose last `info` has numbers
        self.max_abs_reward = 0.0
        self.has_masked_actions = False  # in the latest Q-values
        self.actions: list[int] = []  # of the step in progress

    def reset_with_new_seeds(self) -> Observations:
        return self.envs.reset(self.rng.integers(2**31, size=self.envs.num_envs).tolist())

    def collect(self, network: nn.Module, buffer: Any) -> None:
        self.finish_step(buffer)
        count = min(self.envs.num_envs, self.config.steps - self.steps)
        if count > 0:
            self.select_actions(network, count)
            mask = None if count == self.envs.num_envs else np.arange(self.envs.num_envs) < count
            self.envs.send(np.array(self.actions), mask)
            if not self.envs.is_concurrent:
                self.finish_step(buffer)

    def finish_step(self, buffer: TransitionSink) -> None:
        """Wait for the step in progress, if there is one, and store its transitions."""
        if not self.actions:
            return
        self.latest_step = step = self.envs.receive()
        mask = np.ones(self.envs.num_envs, bool)
        buffer.add_observations(step.observations, self.observations, mask)
        for i in step.has_stepped.nonzero()[0].tolist():
            self.store_step(i, buffer)
        self.actions = []
        self.observations = self.envs.reset_ended()
        if self.observations is not step.observations:
            mask = step.terminated | step.truncated | ~step.has_stepped
            buffer.add_observations(self.observations, step.observations, mask)

    def select_actions(self, network: nn.Module, count: int) -> None:
        """Set the actions of the first `count` instances, and whether each is greedy."""
        epsilon = ddqn.epsilon_at(self.steps, self.config)
        with self.rng_scope.activate():
            values = compute_q_values(network, self.observations, self.config.device)
        is_greedy = values == values.max(axis=1, keepdims=True)  # (num_envs, A)
        if np.count_nonzero(is_greedy) > len(values):
            values = self.break_ties(values, is_greedy)
        self.has_masked_actions = values.min() == -math.inf
        actions = [self.select_action(i, values[i], epsilon) for i in range(count)]
        self.actions = actions + values[count:].argmax(axis=1).tolist()  # a backend may step all
        self.is_greedy = is_greedy[range(len(values)), self.actions].tolist()

    def select_action(self, i: int, values: np.ndarray, epsilon: float) -> int:
        """Return the action of instance `i`, whose state has the Q-values `values`.

        A non-greedy action lasts min(n, `max_repeat`) steps, with P(n) ∝ 1 / n², as in εz-greedy
        (Dabney and others, 2020). Independent random actions would cancel out.
        """
        queue = self.queued_actions[i]
        if queue and values[queue[-1]] > -math.inf:
            return queue.pop()
        queue.clear()
        action = self.select_legal_action(values, epsilon)
        if self.config.max_repeat > 1 and action != values.argmax():
            step_count = min(self.rng.zipf(2), self.config.max_repeat)
            queue += [action] * (step_count - 1)
        return action

    def select_legal_action(self, values: np.ndarray, epsilon: float) -> int:
        if not self.has_masked_actions:
            return self.epsilon_greedy(values, epsilon)
        legal_actions = np.flatnonzero(values > -math.inf)  # a network masks the others with −∞
        return int(legal_actions[self.epsilon_greedy(values[legal_actions], epsilon)])

    def break_ties(self, values: np.ndarray, is_greedy: np.ndarray) -> np.ndarray:
        """Raise one of each state's tied maxima, chosen at random. `argmax` takes the first."""
        values = values.copy()
        for i in np.flatnonzero(is_greedy.sum(axis=1) > 1):
            action = self.rng.choice(np.flatnonzero(is_greedy[i]))
            values[i, action] = np.nextafter(values[i, action], np.inf, dtype=values.dtype)
        return values

    def step(self, i: int, action: int) -> Transition:
        """Return the transition of the step that instance `i` has already taken."""
        if action != self.actions[i]:
            raise InputError(
                f"the environment has already taken action={self.actions[i]}, got {action} in "
                "Collector.step; override Collector.select_action to change an action"
            )
        self.steps += 1
        step = self.latest_step
        state: Any = State(self.observations, i)
        next_state: Any = State(step.observations, i)
        discount = 0.0 if step.terminated[i] else self.config.gamma
        return Transition(state, action, step.rewards.item(i), next_state, discount)

    def store_step(self, i: int, buffer: TransitionSink) -> None:
        """Add the transitions that the latest step of instance `i` completes to `buffer`."""
        accumulator = self.accumulators[i]
        transition = self.step(i, self.actions[i])  # an override may store another action
        completed = []
        if not self.is_greedy[i] or transition.action != self.actions[i]:
            completed += accumulator.flush()  # Watkins's cut: later rewards are off-policy
        completed += accumulator.add(transition)
        self.running_returns[i] += transition.reward
        self.max_abs_reward = max(self.max_abs_reward, abs(transition.reward))
        final_info = self.latest_step.final_infos.get(i)
        if final_info is not None:
            completed += accumulator.flush()
            self.returns.append(self.running_returns[i])
            if final_info:
                self.final_infos.append(final_info)
            self.running_returns[i] = 0.0
        for item in completed:
            buffer.add(item)

    def pop_episodes(self) -> tuple[list[float], list[dict[str, float]]]:
        episodes = self.returns, self.final_infos
        self.returns = []
        self.final_infos = []
        return episodes

    def restart_episodes(self, buffer: TransitionSink, reseed: bool = False) -> None:
        """Abandon the current episodes. Their steps so far are stored, as at a time limit."""
        for accumulator in self.accumulators:
            for transition in accumulator.flush():
                buffer.add(transition)
        self.running_returns = [0.0] * self.envs.num_envs
        no_seeds = [None] * self.envs.num_envs
        self.observations = self.reset_with_new_seeds() if reseed else self.envs.reset(no_seeds)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "states": [State(self.observations, i) for i in range(self.envs.num_envs)],
            "records": self.envs.get_records(),
            "windows": [accumulator.window for accumulator in self.accumulators],
            "queued_actions": self.queued_actions,
            "running_returns": self.running_returns,
            "returns": self.returns,
            "final_infos": self.final_infos,
            "max_abs_reward": self.max_abs_reward,
            "rng": self.rng.bit_generator.state,  # shared with the agent's buffer
            "rng_scope": self.rng_scope.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also replay the episodes in progress. `is_restored` then says whether that was exact."""
        self.steps = state["steps"]
        for accumulator, window in zip(self.accumulators, state["windows"], strict=True):
            accumulator.window = list(map(Transition._make, window))
        self.queued_actions = state["queued_actions"]
        self.running_returns = state["running_returns"]
        self.returns = state["returns"]
        self.final_infos = state["final_infos"]
        self.max_abs_reward = state["max_abs_reward"]
        self.rng.bit_generator.state = state["rng"]
        self.rng_scope.load_state_dict(state["rng_scope"])
        self.observations = stack_states(state["states"])
        replayed = self.envs.replay_episodes(state["records"])
        self.is_restored = bool(replayed and replayed.find_equal_rows(self.observations).all())
