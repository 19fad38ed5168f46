"""The reference's agent with devices, Adam and value normalization, and double Q-learning."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ddqn
from ddqn import Batch, Transition
from ddqn_lab.config import Config
from ddqn_lab.envs.spaces import Observations
from ddqn_lab.errors import DivergenceError
from ddqn_lab.learning.normalization import ScaledValues
from ddqn_lab.learning.replay import ReplayBuffer
from ddqn_lab.runtime import RngScope

type MakeAgent = Callable[[Config, Callable[[], nn.Module], np.random.Generator], Agent]


class Agent(ddqn.Agent):
    config: Config
    buffer: ReplayBuffer  # type: ignore[assignment]

    def __init__(
        self, config: Config, make_network: Callable[[], nn.Module], rng: np.random.Generator
    ) -> None:
        self.rng_scope = RngScope(config.seed, config.device)
        with self.rng_scope.activate():
            super().__init__(config, make_network(), rng)
        self.buffer = ReplayBuffer(config.capacity, rng, config.device)
        self.set_target(self.target)

    def set_target(self, target: nn.Module) -> None:
        self.target = target
        modules = *self.online.modules(), *target.modules()
        self.value_scalers = [module for module in modules if isinstance(module, ScaledValues)]

    @property
    def progress(self) -> float:
        """The fraction of the run's iterations whose updates are done, for schedules."""
        config = self.config
        iteration_count = config.steps / (config.num_envs * config.collect_steps)
        # A vector environment's autoreset steps add iterations.
        return min(1, self.updates // config.gradient_steps / iteration_count)

    def make_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        if self.config.optimizer == "adam":
            return torch.optim.Adam(network.parameters(), lr=self.config.lr, fused=True)
        return super().make_optimizer(network)

    def losses(self, q: Tensor, y: Tensor) -> Tensor:
        if self.value_scalers:  # or the optimizer's epsilon would dominate tiny gradients
            unit = self.value_scalers[0].value_unit
            return super().losses(q / unit, y / unit)
        return super().losses(q, y)

    def update(self, batch: Batch) -> float:
        for module in self.value_scalers:
            module.measure_rewards(batch.rewards)
        try:
            with self.rng_scope.activate():
                return super().update(batch)
        except FloatingPointError as error:
            raise DivergenceError(str(error)) from error

    def state_dict(self) -> dict[str, Any]:
        return {
            "online": self.online.state_dict(),
            "target": self.target.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "buffer": self.buffer.state_dict(),
            "rng_scope": self.rng_scope.state_dict(),
            "updates": self.updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.online.load_state_dict(state["online"])
        self.target.load_state_dict(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.buffer.load_state_dict(state["buffer"])
        self.rng_scope.load_state_dict(state["rng_scope"])
        self.updates = state["updates"]


class TwinBuffer:
    """Adds each transition to a buffer chosen uniformly at random, and samples the active one."""

    def __init__(self, twin_agent: TwinAgent, rng: np.random.Generator) -> None:
        self.twin_agent = twin_agent
        self.rng = rng

    def __len__(self) -> int:
        return min(len(agent.buffer) for agent in self.twin_agent.agents)

    def add_observations(
        self, batch: Observations, previous: Observations, mask: np.ndarray
    ) -> None:
        for agent in self.twin_agent.agents:
            agent.buffer.add_observations(batch, previous, mask)

    def add(self, transition: Transition) -> None:
        self.twin_agent.agents[self.rng.integers(2)].buffer.add(transition)

    def sample(self, batch_size: int) -> Batch:
        return self.twin_agent.agents[0].buffer.sample(batch_size)


class TwinAgent:
    """Double Q-learning (van Hasselt, 2010): two agents, each of which is the other's target.

    `agents[0]` is active: it acts and learns. A sync swaps the two. Their buffers are disjoint, so
    that their errors are independent.
    """

    def __init__(
        self,
        make_agent: MakeAgent,
        config: Config,
        make_network: Callable[[], nn.Module],
        rng: np.random.Generator,
    ) -> None:
        self.config = replace(config, double=True)
        first = make_agent(self.config, make_network, rng)
        second = make_agent(replace(self.config, seed=int(rng.integers(2**31))), make_network, rng)
        first.set_target(second.online)
        second.set_target(first.online)
        self.agents = [first, second]
        self.is_swapped = False
        self.buffer = TwinBuffer(self, rng)

    @property
    def online(self) -> nn.Module:
        return self.agents[0].online

    @property
    def target(self) -> nn.Module:
        return self.agents[0].target

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.agents[0].optimizer

    @property
    def progress(self) -> float:
        return self.agents[0].progress

    @property
    def updates(self) -> int:
        """The updates of both agents. The active one holds the count, for its schedules."""
        return self.agents[0].updates

    @updates.setter
    def updates(self, count: int) -> None:
        self.agents[0].updates = count

    def update(self, batch: Batch) -> float:
        return self.agents[0].update(batch)

    def sync(self) -> None:
        update_count = self.updates
        self.agents.reverse()
        self.is_swapped = not self.is_swapped
        self.updates = update_count

    def state_dict(self) -> dict[str, Any]:
        agent_states = [agent.state_dict() for agent in self.agents]
        return {"agents": agent_states, "is_swapped": self.is_swapped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_swapped != state["is_swapped"]:
            self.sync()
        for agent, agent_state in zip(self.agents, state["agents"], strict=True):
            agent.load_state_dict(agent_state)
