"""Code shared by games.py and atari.py."""

import re
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import ddqn_lab as lab


class LinearLrDecayAgent(lab.Agent):
    """Decays the learning rate linearly to 0 over the run, so that the weights converge."""

    def update(self, batch: lab.Batch) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = self.config.lr * (1 - self.progress)
        return super().update(batch)


class RandomActionWrapper(gym.ActionWrapper[Any, Any, Any]):
    """Makes a greedy policy ε-greedy, which is how the papers evaluate."""

    def __init__(self, env: Any, epsilon: float) -> None:
        super().__init__(env)
        if not isinstance(epsilon, int | float) or not 0 <= epsilon <= 1:
            raise lab.InputError(f"epsilon must be in [0, 1], got {epsilon!r}")
        self.epsilon = epsilon
        self.action_count = env.action_space.n
        self.rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        return super().reset(seed=seed, options=options)

    def action(self, action: Any) -> Any:
        if self.rng.random() < self.epsilon:
            action = self.rng.integers(self.action_count)
        self.executed_action = int(action)
        return action


def normalize_name(name: str) -> str:
    """Map SpaceInvaders, space_invaders and "Space Invaders" to one key."""
    return re.sub(r"[\W_]", "", name).lower()


def parse_flags(env_ids: dict[str, str]) -> dict[str, Any]:
    """Parse the lab's flags, with a game's name, a key of `env_ids`, in place of --env."""
    parser = lab.make_parser()
    parser.usage = "%(prog)s GAME [flags] | --resume DIR | --load MODEL [--render]"
    parser.add_argument("game", nargs="?", default="", help=", ".join(env_ids))
    flags = vars(parser.parse_args())
    game = flags.pop("game")
    ids_by_name = {normalize_name(name): env for name, env in env_ids.items()}
    if normalize_name(game) in ids_by_name:
        flags["env"] = ids_by_name[normalize_name(game)]
    elif game or flags.keys().isdisjoint(["load", "resume", "init_from"]):
        parser.error(f"game must be one of {', '.join(env_ids)}, got {game!r}")
    return flags
