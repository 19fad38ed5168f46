import errno
import importlib
import math
import os
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from helpers import (
    MODELS,
    RandomObservationEnv,
    assert_same_weights,
    make_fault_injector,
    make_test_config,
    read_files,
    read_summary,
)
from pytest import approx
from torch import nn

import ddqn_lab as lab
from ddqn_lab.evaluation.selection import BestModel
from ddqn_lab.storage.directory import RunDirectory
from ddqn_lab.storage.models import read_model, save_model
from test_ddqn import StepCounterEnv, make_constant_network, register_env

# The run directory


@pytest.mark.parametrize(
    "out, message", [("run", "already holds a run"), ("run/model.pt", "cannot write to")]
)
def test_run_directory_never_overwrites_a_run(out, message):
    lab.train(make_test_config(), out="run")
    expected_files = read_files()
    with pytest.raises(lab.InputError, match=message):
        lab.train(make_test_config(steps=2), out=out)
    assert read_files() == expected_files


@pytest.mark.parametrize("resume", [False, True])
def test_run_directory_rejects_a_second_live_run(resume):
    def start_second_run():
        expected_files = read_files()
        with pytest.raises(lab.InputError, match="in use by a running process"):
            lab.train(make_test_config(), out="run", resume=resume)
        assert read_files() == expected_files

    make_collector = make_fault_injector(9, start_second_run)
    assert lab.train(make_test_config(), out="run", make_collector=make_collector).steps == 60


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_run_directory_keeps_the_previous_files_if_a_write_fails(monkeypatch, error):
    previous_files = {}

    def break_writes():
        previous_files.update(read_files())
        monkeypatch.setattr(os, "fsync", Mock(side_effect=error))

    config = make_test_config(eval_every=20)
    with pytest.raises((lab.InputError, KeyboardInterrupt)):
        lab.train(config, out="run", make_collector=make_fault_injector(25, break_writes))
    files = read_files()
    del files["metrics.csv"]  # which is appended to
    assert files == {
        name: previous_files[name] for name in ("model.pt", "result.json", "checkpoint.pt")
    }


def test_run_directory_saves_tensors_on_the_cpu(monkeypatch):
    network = make_constant_network(1, 2)
    device_tensor = Mock(spec=torch.Tensor, cpu=lambda: network.bias.detach())
    monkeypatch.setattr(network, "state_dict", lambda: {"bias": device_tensor})
    save_model(RunDirectory("."), BestModel(network), {}, {})
    assert torch.equal(torch.load("model.pt")["weights"]["bias"], network.bias)


@pytest.mark.parametrize(
    "value, expected", [({3}, "{3}"), ({(0, 1): 5}, {"(0, 1)": 5}), (-math.inf, "-Infinity")]
)
def test_run_directory_writes_what_json_cannot_hold_as_strings(value, expected):
    env_id = register_env(lambda **_: StepCounterEnv())
    lab.train(make_test_config(steps=1, env=env_id, env_kwargs=dict(walls=value)), out="run")
    assert read_summary()["config"]["env_kwargs"] == dict(walls=expected)


# Released models


@pytest.mark.parametrize(
    "name, state, expected_values",
    [
        ("90410cc-cartpole", [1, 0, 0, 0], [0.9431605, 0.3341274]),
        ("90410cc-frozenlake", [1] + [0] * 15, [0.2124259, 0.4715489, 0.6297229, -0.4880148]),
        ("f99f826-fast", [-0.5, 0.01], [-65.72366, -65.33849, -63.04556]),
        ("e2b4f5d-fast", [-9999, 50, 50, 50], [7.072495, -6.096045]),
    ],
)
def test_load_gives_a_released_model_its_values(name, state, expected_values):
    network, _ = lab.load(MODELS / f"{name}.pt")
    values = network(torch.tensor([state], dtype=torch.float32))[0]
    assert values.tolist() == approx(expected_values, rel=1e-5)


def get_policy_values(network, env, observation):
    """Return the Q-values that `lab.policy` computes for `observation`."""
    outputs = []
    network.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    lab.policy(network, env)(observation)
    return outputs[0][0].tolist()


@pytest.mark.parametrize(
    "name, network_name, expected_first_values",
    [
        ("reference", None, [24.25047, 28.00213]),
        ("fast", None, [96.20374, 93.34381]),
        ("dueling", "Dueling", [18.31202, 18.37951]),
        ("taxi", "MaskedNetwork", [-37.07925, -34.95244, -math.inf]),
        ("games", "ConvNet", [0.8516997, 0.911112, 0.9181021]),
        ("atari", "build_conv_net", [0.00191775, -0.02519702, 0.01242413]),
    ],
)
def test_load_gives_a_model_of_version_3_1_its_values(name, network_name, expected_first_values):
    if dependency := dict(games="minatar", atari="ale_py").get(name):
        pytest.importorskip(dependency, reason=f"needs the {name} extra; ale-py needs Python 3.14")
    example = importlib.import_module(name.replace("taxi", "taxi_legacy")) if network_name else None
    make_env = getattr(example, "make_env", None)
    make_network = getattr(example, network_name) if example else None
    network, config = lab.load(MODELS / f"e2b4f5d-{name}.pt", make_env, make_network)
    env = make_env() if make_env else gym.make(config.env)
    values = get_policy_values(network, env, env.reset(seed=0)[0])
    assert values[: len(expected_first_values)] == approx(expected_first_values, rel=1e-4)


def test_load_gives_identity_statistics_to_a_network_that_has_gained_normalization():
    def make_network(shape, action_count, auto_scale=True):
        config = make_test_config(auto_scale=auto_scale)
        return nn.Sequential(lab.mlp(Box(0, 1, shape), action_count, config))

    unscaled = partial(make_network, auto_scale=False)
    expected = lab.train(make_test_config(), None, unscaled, out="run").network
    network, _ = lab.load("run", None, make_network)
    states = 100 * torch.randn(3, 4)
    assert torch.equal(network(states), expected(states))


@pytest.mark.parametrize(
    "dtype, missing_keys, expected_inputs",
    [
        (bool, ["preprocessing", "layout"], [1 / 255, 1]),
        (bool, ["preprocessing"], [1, 1]),
        (np.float32, ["preprocessing"], [1, 255]),
        (np.float32, [], [1, 1]),
    ],
)
def test_load_gives_a_model_the_preprocessing_of_its_version(dtype, missing_keys, expected_inputs):
    space = Dict(flag=Box(0, 1, (1,), dtype), image=Box(0, 255, (1,), np.uint8))
    make_env = partial(RandomObservationEnv, space)
    lab.train(make_test_config(steps=1), make_env, out="run")
    model = torch.load("run/model.pt")
    torch.save({key: model[key] for key in model.keys() - missing_keys} | {"format": 1}, "old.pt")
    network, _ = lab.load("old.pt", make_env)
    network.forward = lambda inputs: inputs
    values = get_policy_values(network, make_env(), dict(flag=[True], image=[255]))
    assert values == approx(expected_inputs)


# Loading


def test_load_ignores_the_saved_device_and_threads(monkeypatch):
    model = torch.load(MODELS / "90410cc-cartpole.pt")
    model["config"] |= dict(env="", device="cuda", threads=9, max_episode_steps=600)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:9")
    torch.save(model, "model.pt")
    _, config = lab.load("model.pt", partial(gym.make, "CartPole-v1"))
    assert vars(config).items() >= dict(device="cpu", threads=1, max_episode_steps=600).items()


def test_load_merges_env_kwargs_with_the_saved_ones():
    kwargs = dict(is_slippery=False, map_name="8x8")
    lab.train(make_test_config(env="FrozenLake-v1", env_kwargs=kwargs, steps=1), out="run")
    _, config = lab.load("run", env_kwargs=dict(is_slippery=True))
    assert config.env_kwargs == dict(is_slippery=True, map_name="8x8")


@pytest.mark.parametrize(
    "make_network, message", [(None, "custom network"), (lambda *_: nn.Linear(4, 2), "do not fit")]
)
def test_load_requires_the_custom_network(make_network, message):
    lab.train(make_test_config(), None, lambda *_: nn.Linear(4, 2, bias=False), out="run")
    with pytest.raises(lab.InputError, match=message):
        lab.load("run", None, make_network)


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(temperature=1), "edited code, with the settings {'temperature'}"),
        (dict(env="antigravity_module:Id-v0"), "add `env='antigravity_module:Id-v0'`"),
        (dict(env=""), "trained on a factory; pass the same make_env"),
    ],
)
def test_load_rejects_a_config_that_it_cannot_trust(settings, message):
    model = torch.load(MODELS / "90410cc-cartpole.pt")
    model["config"] |= settings
    torch.save(model, "model.pt")
    with pytest.raises(lab.InputError, match=message):
        lab.load("model.pt")


def test_read_model_detects_every_flipped_byte_that_matters():
    lab.train(make_test_config(hidden=()), out="run")
    content = Path("run/model.pt").read_bytes()
    expected = repr(read_model("run"))
    for index in range(len(content)):
        Path("flipped.pt").write_bytes(
            content[:index] + bytes([content[index] ^ 255]) + content[index + 1 :]
        )
        try:
            model = read_model("flipped.pt")
        except lab.InputError:
            continue
        assert repr(model) == expected  # the byte was padding or a date


def test_read_model_rejects_a_tensor_marked_as_a_directory():
    """torch.load would return arbitrary numbers for it."""
    lab.train(make_test_config(steps=1), out="run")
    content = bytearray(Path("run/model.pt").read_bytes())
    content[content.rindex(b"archive/data/0") - 8] ^= 0x10  # its attributes in the zip's index
    Path("flipped.pt").write_bytes(content)
    with pytest.raises(lab.InputError, match="is damaged"):
        lab.load("flipped.pt")


@pytest.mark.parametrize("length", [0, 4, 2000])
def test_read_model_rejects_a_truncated_file(length):
    Path("model.pt").write_bytes((MODELS / "90410cc-cartpole.pt").read_bytes()[:length])
    with pytest.raises(lab.InputError, match="model.pt is damaged"):
        lab.load("model.pt")


@pytest.mark.parametrize("content", [torch.ones(2), {}, dict(format=3, config={}, weights={})])
def test_read_model_rejects_a_foreign_file(content):
    torch.save(content, "model.pt")
    with pytest.raises(lab.InputError, match="not a ddqn file of format 2 or lower"):
        lab.load("model.pt")


def test_load_accepts_a_model_that_torch_saved_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        result = lab.train(make_test_config(), out="run")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_weights(lab.load("run")[0], result.network)


class CodeRunner:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.filterwarnings("ignore:.*TORCH_FORCE")
def test_read_model_runs_no_code(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(CodeRunner(), "model.pt")
    with pytest.raises(lab.InputError):
        lab.load("model.pt")
    assert not os.path.exists("created")


def test_load_expands_the_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    result = lab.train(make_test_config(), out="~/run")
    assert_same_weights(lab.load("~/run")[0], result.network)
