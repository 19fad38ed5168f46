"""One conv net and one set of hyperparameters for MinAtar's five games: a template for pixels.

python examples/games.py Breakout [the lab's flags]
python examples/games.py --load runs/DIR --render
"""

import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pixels
import torch
from minatar.gym import BaseEnv
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import ddqn_lab as lab

GAMES = dict(
    Breakout="breakout",
    Asterix="asterix",
    Freeway="freeway",
    SpaceInvaders="space_invaders",
    Seaquest="seaquest",
)
HYPERPARAMETERS: dict[str, Any] = dict(
    steps=8_000_000,
    num_envs=64,  # an update costs more than 64 frames of a game
    epsilon_end=0.1,
    epsilon_steps=500_000,
    buffer_size=200_000,
    n_step=3,
    gamma=0.98,
    warmup=5000,
    batch_size=128,
    optimizer="adam",
    lr=0.0007,
    sync_every=50,
    eval_every=500_000,
    eval_envs=25,
)


class MinAtarEnv(BaseEnv):  # type: ignore[misc]
    """MinAtar's environment, with rendered frames enlarged 40 times."""

    def render(self) -> np.ndarray:
        frame: np.ndarray = (255 * super().render()).astype(np.uint8)  # (10, 10, 3)
        return frame.repeat(40, axis=0).repeat(40, axis=1)


ENV_IDS = {name: f"MinAtar/{name}-v0" for name in GAMES}
for name, game in GAMES.items():  # as in MinAtar's -v0: six sticky actions, rising difficulty
    gym.register(ENV_IDS[name], MinAtarEnv, kwargs=dict(game=game))


class SpatialLinear(nn.Conv2d):
    """A Linear layer over a whole feature map: a conv whose kernel has the size of the map.

    It is computed as a matrix product, because the conv kernels are slow at this size with AVX2.
    """

    def forward(self, features: Tensor) -> Tensor:
        # In the channels_last memory format, neither flatten copies.
        inputs = features.permute(0, 2, 3, 1).flatten(1)  # (B, H · W · C)
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)  # (outputs, H · W · C)
        outputs = nn.functional.linear(inputs, weight, self.bias)
        return outputs[:, :, None, None]  # (B, outputs, 1, 1), as from Conv2d


class DuelingHead(nn.Linear):
    """Q(s, a) = V(s) + A(s, a) − mean_a A(s, a), so that every action's update also trains V."""

    def __init__(self, feature_count: int, action_count: int) -> None:
        super().__init__(feature_count, 1 + action_count)

    def forward(self, features: Tensor) -> Tensor:
        outputs = super().forward(features)
        value = outputs[:, :1]  # (B, 1)
        advantage = outputs[:, 1:]  # (B, A)
        return value + advantage - advantage.mean(dim=1, keepdim=True)


class ConvNet(nn.Module):
    """The paper's network, with each hidden layer normalized, and a dueling head."""

    def __init__(self, shape: tuple[int, ...], action_count: int) -> None:
        super().__init__()
        height, width, channels = shape
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 3),
            nn.GroupNorm(1, 16),  # LayerNorm for images
            nn.ReLU(),
            SpatialLinear(16, 128, (height - 2, width - 2)),
            nn.Flatten(),
            nn.LayerNorm(128),
            nn.ReLU(),
            DuelingHead(128, action_count),
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, states: Tensor) -> Tensor:
        values: Tensor = self.layers(states.permute(0, 3, 1, 2))  # Conv2d takes (B, C, H, W)
        return values


if __name__ == "__main__":
    flags = pixels.parse_flags(ENV_IDS)
    lab.main(flags, HYPERPARAMETERS, make_network=ConvNet, make_agent=pixels.LinearLrDecayAgent)
