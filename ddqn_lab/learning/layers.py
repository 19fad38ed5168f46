"""The layers that the default network adds to the reference's."""

import math

import torch
from torch import Tensor, nn

ADVANTAGE_SCALE = 0.5  # the gaps between actions are smaller than the values
MAX_COSINES = 8
MAX_INDEPENDENT_ACTIONS = 16  # of more, each is tried too rarely to learn at the full rate


class DuelingHead(nn.Linear):
    """Q(s, a) = V(s) + A(s, a) − mean_a A(s, a), so that every action's update also trains V.

    With many actions, A is mostly a sum of cosines of the action's index. Neighbors, such as
    two prices, then learn from each other, and each action's own term learns the rest.
    """

    cosines: Tensor  # (K, A)

    def __init__(self, feature_count: int, action_count: int) -> None:
        cosine_count = min(MAX_COSINES, action_count // MAX_INDEPENDENT_ACTIONS * 2)
        super().__init__(feature_count, 1 + action_count + cosine_count)
        self.weight.data[1:] *= 0.01  # the default would exceed the gaps between actions
        self.bias.data[1:] = 0
        self.output_sizes = [1, action_count, cosine_count]
        self.own_scale = min(1, MAX_INDEPENDENT_ACTIONS / action_count)
        orders = torch.arange(1, cosine_count + 1).unsqueeze(1)  # (K, 1)
        positions = (torch.arange(action_count) + 0.5) / action_count  # (A,)
        self.register_buffer("cosines", torch.cos(math.pi * orders * positions) / orders)

    def forward(self, features: Tensor) -> Tensor:
        value, advantages, coefficients = super().forward(features).split(self.output_sizes, dim=1)
        if len(self.cosines):
            advantages = self.own_scale * advantages + coefficients @ self.cosines  # (B, A)
        centered: Tensor = advantages - advantages.mean(dim=1, keepdim=True)
        return centered.mul(ADVANTAGE_SCALE).add(value)


class MaskedActions(nn.Module):
    """Gives an illegal action the value −∞, so that neither the policy nor a target selects it."""

    def __init__(self, network: nn.Module, mask_inputs: slice) -> None:
        super().__init__()
        self.network = network
        self.mask_inputs = mask_inputs

    def forward(self, inputs: Tensor) -> Tensor:
        values: Tensor = self.network(inputs)  # (B, A)
        return values.masked_fill(inputs[:, self.mask_inputs] == 0, -math.inf)
