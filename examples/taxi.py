"""Taxi with its action mask, which a wrapper moves from `info` into the observation."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import ddqn_lab as lab

CONFIG = replace(lab.Config(**lab.PRESETS["fast"]), steps=300_000, eval_every=20_000)


def make_env() -> gym.Env[Any, Any]:
    return lab.ActionMaskWrapper(gym.make("Taxi-v4"))


if __name__ == "__main__":
    config = replace(CONFIG, seed=int(sys.argv[1]) if sys.argv[1:] else 0)
    result = lab.train(config, make_env, log=print)
    print(lab.evaluate(result.network, replace(config, eval_episodes=20_000), make_env))
