import sys

import numpy as np
import pytest
from helpers import make_test_config

import ddqn_lab as lab
from ddqn_lab.envs.rendering import DISPLAY_VARIABLES, make_rendered_env
from test_ddqn import StepCounterEnv, register_env


def render_saved_model(run_cli, render_modes):
    """Return the instance and mode of each `render` call. Episodes have 2 steps."""
    calls = []

    class DrawingEnv(StepCounterEnv):  # it has no render_fps, and never calls `render` itself
        metadata = {"render_modes": render_modes}

        def __init__(self, render_mode=None):
            super().__init__(length=2)
            self.render_mode = render_mode

        def render(self):
            calls.append((self, self.render_mode))
            return np.zeros((8, 8, 3), np.uint8)

    lab.train(make_test_config(env=register_env(DrawingEnv), eval_envs=2), out="run")
    run_cli("--load run --render")
    return calls


@pytest.mark.parametrize("modes, expected_count", [(["human"], 3 * 2), (["rgb_array"], 3 * 3)])
def test_render_shows_every_step_of_three_episodes(run_cli, modes, expected_count):
    assert len(render_saved_model(run_cli, modes)) == expected_count


def test_render_opens_one_window_and_prefers_rgb_array(run_cli):
    ((_, mode),) = set(render_saved_model(run_cli, ["human", "rgb_array"]))
    assert mode == "rgb_array"


def test_render_rejects_an_environment_without_render_modes():
    with pytest.raises(lab.InputError, match=r"render_modes=\[\]"):
        make_rendered_env(lab.Config(env=register_env(StepCounterEnv)))


def test_render_exits_when_the_window_is_closed():
    pygame = pytest.importorskip("pygame")
    with make_rendered_env(lab.Config()) as env:
        env.reset(seed=0)
        pygame.event.post(pygame.event.Event(pygame.QUIT))
        with pytest.raises(SystemExit, match="143"):
            env.step(0)


@pytest.fixture
def remove_display(monkeypatch):
    for name in DISPLAY_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_render_reports_a_missing_display(remove_display):
    with pytest.raises(lab.InputError, match="no display"):
        make_rendered_env(lab.Config())


@pytest.mark.parametrize("name", ["DISPLAY", "WAYLAND_DISPLAY"])
def test_render_accepts_x11_and_wayland(remove_display, monkeypatch, name):
    monkeypatch.setenv(name, "any")
    assert make_rendered_env(lab.Config()).render_mode == "human"
