"""Environments that display their episodes, for `--render`."""

import os
import signal
import sys
from typing import Any

import gymnasium as gym

from ddqn_lab.config import Config
from ddqn_lab.envs.factory import make_registered_env
from ddqn_lab.errors import InputError, Terminated

DISPLAY_VARIABLES = {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"}


class RenderEachStep(gym.Wrapper[Any, Any, Any, Any]):
    """Many environments leave the call of `render` to their user, even in "human" mode."""

    def step(self, action: Any) -> Any:
        self.render()
        return self.env.step(action)


class ClosableWindow(gym.wrappers.HumanRendering[Any, Any]):
    """Exits on pygame's QUIT event, to which pygame converts the close button and SIGTERM."""

    def step(self, action: Any) -> Any:
        import pygame  # from the render extra

        if pygame.event.peek(pygame.QUIT):
            raise Terminated(128 + signal.SIGTERM)
        return super().step(action)


def has_display() -> bool:
    return sys.platform != "linux" or not DISPLAY_VARIABLES.isdisjoint(os.environ)


def can_render(env: gym.Env[Any, Any]) -> bool:
    modes = env.metadata.get("render_modes", [])
    return has_display() if "rgb_array" in modes else "human" in modes


def make_rendered_env(config: Config) -> gym.Env[Any, Any]:
    with make_registered_env(config) as env:
        modes = env.metadata.get("render_modes", [])
    if "rgb_array" in modes:
        if not has_display():
            raise InputError("--render found no display: DISPLAY and WAYLAND_DISPLAY are unset")
        env = make_registered_env(config, render_mode="rgb_array")
        env.metadata = {"render_fps": 30} | env.metadata
        return ClosableWindow(env)
    if "human" in modes:
        return RenderEachStep(make_registered_env(config, render_mode="human"))
    raise InputError(f"--render needs a render mode, but env={config.env} has render_modes={modes}")
