import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import RandomObservationEnv, assert_rejected_before_writing, make_fast_config

import ddqn_lab as lab


class MaskedBanditEnv(gym.Env):
    """Higher actions pay more, and one random action of three is illegal."""

    observation_space = Box(0, 1, (2,))
    action_space = Discrete(3, start=1)

    def __init__(self, has_info):
        self.has_info = has_info
        if not has_info:
            self.action_masks = lambda: self.mask.tolist()

    def observe(self):
        self.mask = self.np_random.permutation(3) > 0
        return np.zeros(2, np.float32), {"action_mask": self.mask} if self.has_info else {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert self.mask[action - 1], "illegal action"
        observation, info = self.observe()
        return observation, float(action), self.np_random.random() < 0.3, False, info


def make_masked_env(has_info=True):
    return lab.ActionMaskWrapper(MaskedBanditEnv(has_info))


def train_briefly(make_env, **arguments):
    return lab.train(make_fast_config(steps=800, eval_episodes=10), make_env, **arguments)


@pytest.mark.parametrize("has_info", [True, False])
def test_training_and_evaluation_take_only_legal_actions(has_info):
    result = train_briefly(partial(make_masked_env, has_info))
    assert result.score.episodes == 10
    assert not any("action mask" in warning for warning in result.warnings)


@pytest.mark.parametrize("legal_index", range(3))
def test_loaded_policy_and_export_apply_the_mask(legal_index):
    train_briefly(make_masked_env, out="run")
    network, _ = lab.load("run", make_masked_env)
    observation = {"action_mask": np.eye(3, dtype=np.int8)[legal_index], "observation": [0, 0]}
    assert lab.policy(network, make_masked_env())(observation) == legal_index + 1
    inputs = torch.tensor([[*observation["action_mask"], 0.0, 0.0]], dtype=torch.float32)
    values = torch.export.export(network, (inputs,)).module()(inputs)[0]
    assert (values > -math.inf).tolist() == observation["action_mask"].astype(bool).tolist()


def test_mask_is_found_among_other_keys():
    space = Dict(a=Discrete(3), action_mask=Box(1, 1, (2,)), b=Box(0, 1, (2, 2)))
    network = train_briefly(partial(RandomObservationEnv, space)).network
    values = network(torch.tensor([[1.0, 1, 1, 0, 1, 1, 1, 1, 1]]))
    assert values.isfinite().tolist() == [[False, True]]


def test_mask_must_have_an_entry_per_action():
    make_env = partial(RandomObservationEnv, Dict(action_mask=MultiBinary(3)))
    assert_rejected_before_writing("one entry for each of 2 actions, got 3", make_env)


def test_wrapper_rejects_an_environment_without_a_mask():
    with pytest.raises(lab.InputError, match="action_masks"):
        lab.ActionMaskWrapper(gym.make("CartPole-v1")).reset()


@pytest.mark.parametrize("has_info", [True, False])
def test_unused_mask_gets_one_hint(has_info):
    class PermissiveEnv(MaskedBanditEnv):
        def step(self, action):
            self.mask[:] = True
            return super().step(action)

    warnings = train_briefly(partial(PermissiveEnv, has_info)).warnings
    assert sum("ddqn_lab.ActionMaskWrapper(env)" in warning for warning in warnings) == 1


def test_earlier_model_reads_its_mask_as_a_plain_input():
    train_briefly(make_masked_env, out="run")
    model = torch.load("run/model.pt")
    weights = {name.removeprefix("network."): item for name, item in model["weights"].items()}
    torch.save(model | dict(format=1, preprocessing=3, weights=weights), "old.pt")
    network, _ = lab.load("old.pt", make_masked_env)
    assert network(torch.zeros(1, 5)).isfinite().all()
