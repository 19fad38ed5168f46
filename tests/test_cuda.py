"""--device cuda. These tests are skipped without a GPU."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_same_weights, make_fast_config, make_test_config
from torch import nn

import ddqn_lab as lab
from test_ddqn import SEED

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def train_with_dropout(steps=100, **arguments):
    def make_network(shape, action_count):
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, action_count))

    config = make_test_config(steps=steps, eval_every=50, device="cuda", optimizer="adam")
    return lab.train(config, None, make_network, **arguments)


def test_seed_determines_dropout():
    first = train_with_dropout()
    torch.rand(1, device="cuda")
    assert_same_weights(train_with_dropout().network, first.network)


def test_train_restores_the_callers_generator():
    expected = torch.cuda.get_rng_state()
    train_with_dropout()
    assert torch.equal(torch.cuda.get_rng_state(), expected)


def test_resume_equals_an_uninterrupted_run():
    train_with_dropout(steps=50, out="run")
    resumed = train_with_dropout(out="run", resume=True)
    assert resumed.metrics[-1]["loss"] == train_with_dropout().metrics[-1]["loss"]


def test_resume_continues_on_the_cpu():
    config = make_test_config(steps=30, device="cuda", optimizer="adam")
    lab.train(config, out="run")
    assert lab.train(replace(config, steps=60, device="cpu"), out="run", resume=True).steps == 60


def test_seed_determines_a_conv_nets_weights():
    pytest.importorskip("ale_py", reason="needs the atari extra")
    import atari

    settings = dict(steps=8000, eval_episodes=1, device="cuda", seed=SEED)
    config = lab.Config(**atari.HYPERPARAMETERS | settings, env=atari.ENV_IDS["Boxing"])
    first, second = (lab.train(config, **atari.HOOKS).network for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_fast_preset_solves_cartpole():
    assert lab.train(make_fast_config(device="cuda")).solved


def test_model_is_saved_on_the_cpu():
    train_with_dropout(out="run")
    assert all(tensor.is_cpu for tensor in torch.load("run/model.pt")["weights"].values())
