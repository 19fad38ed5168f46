"""The layers that the default network adds to the reference's."""

import math

from torch import Tensor, nn


class DuelingHead(nn.Linear):
    """Q(s, a) = V(s) + A(s, a) − mean_a A(s, a), so that every action's update also trains V."""

    def __init__(self, feature_count: int, action_count: int) -> None:
        super().__init__(feature_count, 1 + action_count)
        self.weight.data[1:] *= 0.01  # the default would exceed the gaps between actions
        self.bias.data[1:] = 0

    def forward(self, features: Tensor) -> Tensor:
        outputs = super().forward(features)
        value = outputs[:, :1]  # (B, 1)
        advantages = outputs[:, 1:]  # (B, A)
        return value + advantages - advantages.mean(dim=1, keepdim=True)


class MaskedActions(nn.Module):
    """Gives an illegal action the value −∞, so that neither the policy nor a target selects it."""

    def __init__(self, network: nn.Module, mask_inputs: slice) -> None:
        super().__init__()
        self.network = network
        self.mask_inputs = mask_inputs

    def forward(self, inputs: Tensor) -> Tensor:
        values: Tensor = self.network(inputs)  # (B, A)
        return values.masked_fill(inputs[:, self.mask_inputs] == 0, -math.inf)
