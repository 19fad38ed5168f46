import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text
from helpers import RandomObservationEnv, assert_rejected_before_writing, make_test_config
from pytest import approx
from torch import nn
from torch.testing import assert_close

import ddqn_lab as lab
from ddqn_lab import Config
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.spaces import ObservationEncoder
from ddqn_lab.learning.networks import build_network, compute_q_values, get_metadata
from ddqn_lab.storage.migrations import ENCODERS
from test_ddqn import SEED, StepCounterEnv

UNIT_BOX = Box(-1, 1, (4,))


def make_seeded_mlp(space=UNIT_BOX, **settings):
    torch.manual_seed(SEED)
    return lab.mlp(space, 2, Config(**settings))


def compute_identity_values(rows):
    observations = ObservationEncoder(Box(0, 1, (2,))).encode_batch(rows, len(rows))
    return compute_q_values(nn.Identity(), observations, "cpu")


def make_reset_instance(env):
    instance = EnvInstance(env)
    instance.reset()
    return instance


@pytest.mark.parametrize("layer_norm", [False, True])
def test_mlp_applies_layer_norm_before_each_relu(layer_norm):
    network = make_seeded_mlp(layer_norm=layer_norm)
    *hidden_layers, head = (layer for layer in network if isinstance(layer, nn.Linear))
    states = features = torch.randn(3, 4)
    for layer in hidden_layers:
        features = layer(features)
        if layer_norm:
            variance, mean = torch.var_mean(features, dim=1, correction=0, keepdim=True)
            features = (features - mean) / (variance + 1e-5) ** 0.5
        features = features.clamp(min=0)
    assert_close(network(states), head(features))


def test_mlp_init_gain_scales_only_the_first_layer_and_layer_norms():
    expected = make_seeded_mlp(layer_norm=True).state_dict()
    for name in "1.weight", "2.weight", "5.weight":
        expected[name] *= 3
    assert_close(make_seeded_mlp(layer_norm=True, init_gain=3).state_dict(), expected)


def test_mlp_auto_scale_keeps_the_layer_indices():
    network = make_seeded_mlp(auto_scale=True)
    assert_close(dict(network.named_parameters()), make_seeded_mlp().state_dict())


def test_mlp_auto_scale_normalizes():
    assert isinstance(make_seeded_mlp(auto_scale=True), lab.Scaled)


def test_build_network_passes_the_input_shape_and_action_count():
    env = make_reset_instance(RandomObservationEnv(Discrete(5), Discrete(3)))
    network = build_network(Config(), env, lambda shape, count: nn.Linear(*shape, count))
    assert network.weight.shape == (3, 5)


def test_build_network_moves_the_network_to_the_device():
    network = build_network(Config(device="meta"), make_reset_instance(StepCounterEnv()), None)
    assert next(network.parameters()).is_meta


def test_build_network_records_the_preprocessing_version():
    env = EnvInstance(StepCounterEnv(), make_encoder=ENCODERS[2])
    env.reset()
    assert get_metadata(build_network(Config(), env, None)).encoder_class is ENCODERS[2]


def test_build_network_rejects_a_wrong_output_shape():
    message = r"shape \(2, 2\), got \(2, 3\)"
    assert_rejected_before_writing(message, StepCounterEnv, lambda *_: nn.Linear(1, 3))


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.slow
def test_network_with_spectral_norm_stays_constrained(norm):
    def make_network(shape, action_count):
        return nn.Sequential(norm(nn.Linear(4, 8)), nn.ReLU(), nn.Linear(8, action_count))

    network = lab.train(make_test_config(steps=300, lr=0.003), None, make_network).network
    assert torch.linalg.matrix_norm(network[0].weight, 2).item() == approx(1, abs=0.05)


@pytest.mark.slow
def test_network_that_caches_a_tensor_on_its_first_pass_learns():
    class CachingLinear(nn.LazyLinear):
        cls_to_become = None
        scale = None

        def forward(self, states):
            if self.scale is None:
                self.scale = torch.ones(2)
            return self.scale * super().forward(states)

    config = make_test_config(steps=300, gamma=0, lr=0.01)
    network = lab.train(config, partial(StepCounterEnv, 1), lambda *_: CachingLinear(2)).network
    reward = 1
    assert network.bias.tolist() == approx([reward, reward], abs=0.1)


@pytest.mark.parametrize("values", [(-math.inf, -math.inf), (math.nan, 0), (math.inf, 0)])
def test_compute_q_values_rejects_a_state_without_a_finite_maximum(values):
    with pytest.raises(lab.DivergenceError, match="no legal action has a finite Q-value") as error:
        compute_identity_values([(0, 1), values])
    assert f"got [{values[0]}" in str(error.value)


def test_compute_q_values_accepts_an_action_that_is_masked_in_every_state():
    values = [[0, -math.inf], [1, -math.inf]]
    assert compute_identity_values(values).tolist() == values


@pytest.mark.parametrize(
    "trained_space, other_space",
    [
        (Dict(a=Box(0, 1), b=Box(0, 1)), Dict(b=Box(0, 1), a=Box(0, 1))),
        (Text(1, charset="ab"), Text(1, charset="xy")),
        (Discrete(2), Discrete(2, start=1)),
        (MultiDiscrete([2, 3]), MultiDiscrete([3, 2])),
        (Box(0, 255, (1,), np.uint8), Box(0, 255, (1,))),
        (Box(0, 1, (2,)), Box(0, 1, (3,))),
    ],
)
@pytest.mark.parametrize("call", ["load", "evaluate", "policy"])
def test_metadata_rejects_observations_with_another_meaning(trained_space, other_space, call):
    config = make_test_config(steps=1, checkpoint_seconds=0)
    network = lab.train(config, partial(RandomObservationEnv, trained_space), out="run").network
    make_env = partial(RandomObservationEnv, other_space)
    calls = {
        "load": lambda: lab.load("run", make_env),
        "evaluate": lambda: lab.evaluate(network, config, make_env),
        "policy": lambda: lab.policy(network, make_env())(other_space.sample()),
    }
    with pytest.raises(lab.InputError, match="trained on the observation"):
        calls[call]()


def test_metadata_rejects_another_action_count():
    network = build_network(Config(), make_reset_instance(StepCounterEnv()), None)
    env = RandomObservationEnv(StepCounterEnv.observation_space, Discrete(3))
    with pytest.raises(lab.InputError, match=r"\(\(1,\), 2\), got \(\(1,\), 3\)"):
        get_metadata(network).validate_instance(make_reset_instance(env))
