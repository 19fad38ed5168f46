"""The moving average of the online weights, which has less of the updates' noise."""

from typing import Any

import torch
from torch import nn


class WeightAverage:
    """An exponential moving average of a network's parameters, with a time constant in steps."""

    def __init__(self, network: nn.Module, time_constant: int) -> None:
        self.time_constant = time_constant  # 0 disables the average
        self.steps = 0
        self.restart(network)

    def restart(self, network: nn.Module) -> None:
        self.network = network
        self.parameters = dict(network.named_parameters(remove_duplicate=False))
        names = self.parameters if self.time_constant else ()
        self.means = {name: self.parameters[name].detach().clone() for name in names}

    @torch.no_grad()
    def update(self, network: nn.Module, steps: int) -> None:
        if network is not self.network:  # twins swap roles, and their weights are unrelated
            self.restart(network)
        # A time constant near the steps so far would keep much of the initial weights.
        time_constant = max(1, min(self.time_constant, steps / 4))
        for name, mean in self.means.items():
            mean.lerp_(self.parameters[name], min(1, (steps - self.steps) / time_constant))
        self.steps = steps

    def get_weights(self, network: nn.Module) -> dict[str, Any]:
        """Return the `state_dict` of `network`, with averaged parameters and current buffers."""
        weights = network.state_dict()
        if network is self.network:
            weights.update(self.means)
        return weights

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for name, mean in self.means.items():
            mean.copy_(state["means"][name])
