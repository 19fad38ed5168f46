"""The environment and network that open a model which taxi.py saved before ddqn 5.0."""

import math
from typing import Any

import gymnasium as gym
from torch import Tensor, nn

import ddqn_lab as lab

CONFIG = lab.Config(hidden=(96, 64), layer_norm=True, auto_scale=True)


def make_env() -> Any:
    env: Any = gym.make("Taxi-v4")
    get_mask = env.unwrapped.action_mask
    space = gym.spaces.Tuple([env.observation_space, gym.spaces.MultiBinary(6)])
    return gym.wrappers.TransformObservation(env, lambda state: (state, get_mask(state)), space)


class MaskedNetwork(nn.Module):
    def __init__(self, shape: tuple[int, ...], action_count: int) -> None:
        super().__init__()
        self.input_sizes = [shape[0] - action_count, action_count]  # a Tuple arrives flattened
        self.q = lab.mlp(gym.spaces.Box(0, 1, (self.input_sizes[0],)), action_count, CONFIG)

    def forward(self, inputs: Tensor) -> Tensor:
        states, masks = inputs.split(self.input_sizes, dim=1)  # (B, 500) and (B, A)
        values: Tensor = self.q(states)
        return values.masked_fill(masks == 0, -math.inf)
