"""A dueling head (Wang and others, 2016), as an example of a custom network."""

import math
import sys
from pathlib import Path

from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import ddqn_lab as lab


class Dueling(nn.Module):
    """Q(s, a) = V(s) + A(s, a) − mean_a A(s, a), so that every action's update also trains V."""

    def __init__(self, shape: tuple[int, ...], action_count: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(shape), 512),
            nn.ReLU(),
            nn.Linear(512, 128),
            nn.ReLU(),
        )
        self.value = nn.Linear(128, 1)
        self.advantage = nn.Linear(128, action_count)

    def forward(self, states: Tensor) -> Tensor:
        features = self.body(states)  # (B, 128)
        value: Tensor = self.value(features)  # (B, 1)
        advantage: Tensor = self.advantage(features)  # (B, A)
        return value + advantage - advantage.mean(dim=1, keepdim=True)


if __name__ == "__main__":
    lab.main(make_network=Dueling)
