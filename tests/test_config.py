import math
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from helpers import make_test_config

import ddqn
import ddqn_lab as lab
from ddqn_lab import PRESETS, Config

LAB_FIELDS = [
    setting.name
    for setting in fields(Config)
    if setting.type is not str and not hasattr(ddqn.Config, setting.name)
]


@pytest.mark.parametrize("name", [*LAB_FIELDS, "steps", "lr", "hidden", "double"])
@pytest.mark.parametrize("value", [math.nan, "3"])
def test_config_rejects_nan_and_strings(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be .*, got {value!r}"):
        Config(**{name: value})


@pytest.mark.parametrize("name", [name for name in LAB_FIELDS if name != "goal"])
def test_config_rejects_negative_values(name):
    with pytest.raises(ValueError, match=f"^{name} must be .*, got -1"):
        Config(**{name: -1})


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(init_gain=0), "init_gain must be positive and finite, got 0"),
        (dict(steps=math.inf), "steps must be an integer, got inf"),
        (dict(optimizer="sgd"), "optimizer must be rmsprop or adam, got sgd"),
        (dict(twin=True, polyak=0.5), "twin=True requires polyak=0, got polyak=0.5"),
        (dict(PRESETS["online"], n_step=3), "buffer_size must be at least 3 for n_step=3, got 1"),
        (dict(threads=1e10), "threads must be at most 1024, got 10000000000"),
        (dict(max_repeat=0), "max_repeat must be positive and finite, got 0"),
    ],
)
def test_config_error_names_parameter_and_value(settings, message):
    with pytest.raises(lab.InputError, match=message):
        Config(**settings)


@pytest.mark.parametrize("preset", PRESETS)
def test_config_derives_nothing_that_replace_would_leave_stale(preset):
    changes = dict(double=True, num_envs=1)
    assert replace(Config(**PRESETS[preset]), **changes) == Config(**PRESETS[preset] | changes)


@pytest.mark.parametrize(
    "settings",
    [
        dict(steps=1, seed=2**64 - 1),
        dict(steps=1, num_envs=8),
        dict(steps=1, epsilon_steps=0, epsilon_end=0, goal=-1e9),
        dict(batch_size=512, warmup=320, steps=520),
        dict(gamma=1, huber_delta=0, hidden=(), max_episode_steps=1),
        dict(lr=np.float64(0.1), seed=np.int64(3), steps=1e2, hidden=np.array([4, 1])),
        dict(double=np.True_, optimizer=np.str_("adam"), buffer_size=4, hidden=3),
    ],
)
def test_config_with_boundary_values_trains_and_loads(settings):
    config = make_test_config(**settings)
    lab.train(config, out="run")
    _, loaded_config = lab.load("run")
    assert loaded_config == config


def test_config_converts_numpy_values_in_env_kwargs():
    kwargs = dict(gravity=np.float64(-9), limits=[np.int64(1), (math.inf,)], name=np.str_("a"))
    expected = dict(gravity=-9.0, limits=[1, (math.inf,)], name="a")
    assert repr(Config(env_kwargs=kwargs).env_kwargs) == repr(expected)


@pytest.mark.parametrize("value", [np.ones(2), object(), Path("map")])
def test_config_rejects_env_kwargs_that_a_model_cannot_hold(value):
    with pytest.raises(ValueError, match="env_kwargs must hold only"):
        Config(env_kwargs={"x": value})
