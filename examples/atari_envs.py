"""Atari games under the protocol of Mnih and others (2015), as single and vector environments."""

import os
from functools import partial
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from pixels import RandomActionWrapper

FRAME_SKIP = 4
FRAME_SIZE = 42  # a quarter of the paper's pixels
EPSILON = 0.05  # the paper's rate of random actions in evaluation
MAX_EPISODE_STEPS = 4500  # the paper's 5 minutes
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # suppresses its start-up banner
cv2.setNumThreads(1)


def make_frame_env(game: str, size: Any, render_mode: str | None) -> Any:
    """Return a game whose observation is one gray frame."""
    v4_settings: Any = dict(frameskip=1, repeat_action_probability=0)  # some games lack that id
    env: Any = ale_py.AtariEnv(game, obs_type="ram", render_mode=render_mode, **v4_settings)
    # AtariPreprocessing reads the screen itself, so the game's own observation may be the cheapest.
    env.observation_space = gym.spaces.Box(0, 255, env.ale.getScreenDims(), np.uint8)
    noop_max = 30 if env.get_action_meanings()[0] == "NOOP" else 0
    return gym.wrappers.AtariPreprocessing(env, noop_max, FRAME_SKIP, size)


def make_game(
    game: str, size: int = FRAME_SIZE, epsilon: float = EPSILON, render_mode: str | None = None
) -> Any:
    """Return a game with the observations of `VectorGame`: (4, size, size), padded with zeros."""
    env = make_frame_env(game, size, render_mode)
    env = gym.wrappers.FrameStackObservation(env, 4, padding_type="zero")
    return RandomActionWrapper(env, epsilon)


def make_game_v0(game: str, epsilon: float = EPSILON, render_mode: str | None = None) -> Any:
    """Return a game with the observations that saved models of a -v0 id expect: (42, 40, 4)."""
    env = gym.wrappers.FrameStackObservation(make_frame_env(game, (40, 42), render_mode), 4)
    space = gym.spaces.Box(0, 255, (42, 40, 4), np.uint8)
    stacked_env = gym.wrappers.TransformObservation(env, lambda item: cv2.merge(list(item)), space)
    return RandomActionWrapper(stacked_env, epsilon)


class VectorGame(AtariVectorEnv):  # type: ignore[misc, unused-ignore]
    """The instances of `make_game`, emulated in background threads."""

    def __init__(
        self,
        game: str,
        num_envs: int,
        max_episode_steps: int,
        size: int = FRAME_SIZE,
        epsilon: float = EPSILON,
    ) -> None:
        super().__init__(
            game,
            num_envs,
            num_threads=min(num_envs, os.process_cpu_count() or 1),
            max_num_frames_per_episode=FRAME_SKIP * max_episode_steps,
            autoreset_mode="SameStep",
            img_height=size,
            img_width=size,
            reward_clipping=False,
            use_fire_reset=False,
        )
        self.epsilon = epsilon

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        return super().reset(seed=seed, options=options)

    def send(self, actions: np.ndarray) -> None:
        is_random = self.np_random.random(self.num_envs) < self.epsilon
        action_space: Any = self.single_action_space
        random_actions = self.np_random.integers(action_space.n, size=self.num_envs)
        actions = np.where(is_random, random_actions, actions)
        self.executed_action = actions.tolist()  # of each instance
        super().send(actions)

    def get_attr(self, name: str) -> Any:
        return getattr(self, name)


ENV_IDS = {}
for spec in [spec for spec in gym.registry.values() if spec.namespace == "ALE"]:
    rom = spec.kwargs["game"]
    register = partial(gym.register, max_episode_steps=MAX_EPISODE_STEPS)
    ENV_IDS[spec.name] = f"Atari/{spec.name}-v1"
    register(f"Atari/{spec.name}-v0", partial(make_game_v0, rom))
    register(
        ENV_IDS[spec.name], partial(make_game, rom), vector_entry_point=partial(VectorGame, rom)
    )
