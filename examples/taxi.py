"""Taxi with its action mask: the observation carries the mask, and the network applies it."""

import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import ddqn_lab as lab

CONFIG = replace(lab.Config(**lab.PRESETS["fast"]), steps=300_000, eval_every=20_000, eval_envs=25)


def make_env() -> Any:
    env: Any = gym.make("Taxi-v4")
    get_mask = env.unwrapped.action_mask  # what Taxi also reports as info["action_mask"]
    space = gym.spaces.Tuple([env.observation_space, gym.spaces.MultiBinary(6)])
    return gym.wrappers.TransformObservation(env, lambda state: (state, get_mask(state)), space)


class MaskedNetwork(nn.Module):
    """Gives an illegal action the value −∞, so that neither the policy nor a target selects it."""

    def __init__(self, shape: tuple[int, ...], action_count: int) -> None:
        super().__init__()
        self.input_sizes = [shape[0] - action_count, action_count]  # a Tuple arrives flattened
        self.q = lab.mlp(gym.spaces.Box(0, 1, (self.input_sizes[0],)), action_count, CONFIG)

    def forward(self, inputs: Tensor) -> Tensor:
        states, masks = inputs.split(self.input_sizes, dim=1)  # (B, 500) and (B, A)
        values: Tensor = self.q(states)
        return values.masked_fill(masks == 0, -math.inf)


if __name__ == "__main__":
    config = replace(CONFIG, seed=int(sys.argv[1]) if sys.argv[1:] else 0)
    result = lab.train(config, make_env, MaskedNetwork, log=print)
    print(lab.evaluate(result.network, replace(config, eval_episodes=20_000), make_env))
