"""The default network, the metadata of any network, and its Q-values."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import ddqn
from ddqn_lab.config import Config
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.spaces import MASK_KEY, ObservationEncoder, Observations, State, stack_states
from ddqn_lab.errors import DivergenceError, InputError
from ddqn_lab.learning.normalization import Scaled
from ddqn_lab.runtime import get_memory_limit

type MakeNetwork = Callable[[tuple[int, ...], int], nn.Module]  # from (input shape, A)
BYTES_PER_WEIGHT = 24  # float32 in two networks, a snapshot, the gradient and the optimizer


@dataclass(frozen=True)
class NetworkMetadata:
    """What a network was trained on. None is unknown, as for a model from the reference."""

    dimensions: tuple[tuple[int, ...], int] | None = None
    layout: str | None = None
    encoder_class: type[ObservationEncoder] = ObservationEncoder
    is_from_factory: bool = False  # no environment id describes its task

    def validate_instance(self, env: EnvInstance) -> None:
        """Raise unless the inputs and actions of `env` mean what they did in training."""
        if self.dimensions not in (None, env.dimensions):
            raise InputError(
                f"the network was trained on the observation shape and action count "
                f"{self.dimensions}, got {env.dimensions}"
            )
        if self.layout not in (None, env.encoder.layout):
            raise InputError(
                f"the network was trained on the observation {self.layout}, got "
                f"{env.encoder.layout}; give the same parts in the same order"
            )


def get_metadata(network: nn.Module) -> NetworkMetadata:
    """Return the metadata of `network`, or of a network that it wraps."""
    for module in network.modules():
        metadata = getattr(module, "ddqn_metadata", None)
        if isinstance(metadata, NetworkMetadata):
            return metadata
    return NetworkMetadata()


def mlp(states: gym.spaces.Box, actions: int, config: Config) -> nn.Sequential:
    """Return the reference's network, with the additions that `config` enables."""
    sizes = states.low.size, *config.hidden, actions
    weight_count = sum(map(math.prod, itertools.pairwise(sizes)))
    if BYTES_PER_WEIGHT * weight_count > get_memory_limit(config.device):
        raise InputError(f"hidden={config.hidden} gives {weight_count:.2g} weights, beyond memory")
    layers: list[Any] = []
    for layer in ddqn.build_mlp(states.low.size, actions, config.hidden):
        if config.layer_norm and isinstance(layer, nn.ReLU):
            layer_norm = nn.LayerNorm(layers[-1].out_features)
            layer_norm.weight.data *= config.init_gain  # larger features reach large values sooner
            layers.append(layer_norm)
        layers.append(layer)
    first_layer = layers[1]  # after nn.Flatten
    first_layer.weight.data *= config.init_gain  # larger weights separate nearby states
    return Scaled(states.shape, *layers) if config.auto_scale else nn.Sequential(*layers)


class MaskedActions(nn.Module):
    """Gives an illegal action the value −∞, so that neither the policy nor a target selects it."""

    def __init__(self, network: nn.Module, mask_inputs: slice) -> None:
        super().__init__()
        self.network = network
        self.mask_inputs = mask_inputs

    def forward(self, inputs: Tensor) -> Tensor:
        values: Tensor = self.network(inputs)  # (B, A)
        return values.masked_fill(inputs[:, self.mask_inputs] == 0, -math.inf)


def build_default_network(config: Config, env: EnvInstance) -> nn.Module:
    network = mlp(env.encoder.box, len(env.actions), config)
    mask = env.encoder.find_action_mask()
    if mask and mask.stop - mask.start != len(env.actions):
        raise InputError(
            f"{MASK_KEY} must have one entry for each of {len(env.actions)} actions, got "
            f"{mask.stop - mask.start}"
        )
    return MaskedActions(network, mask) if mask else network


def build_network(config: Config, env: EnvInstance, make_network: MakeNetwork | None) -> nn.Module:
    """Return a new network for `env`, in evaluation mode on `config.device`, with its metadata."""
    shape, action_count = env.dimensions
    network = (
        make_network(shape, action_count) if make_network else build_default_network(config, env)
    )
    network.to(config.device).eval()
    with torch.no_grad():
        output_shape = tuple(network(torch.zeros(2, *shape, device=config.device)).shape)
    if output_shape != (2, action_count):
        raise InputError(
            f"make_network must map 2 states to the shape (2, {action_count}), got {output_shape}"
        )
    network.ddqn_metadata = NetworkMetadata(  # type: ignore[assignment]
        env.dimensions, env.encoder.layout, type(env.encoder), not config.env
    )
    return network


@torch.no_grad()
def compute_q_values(network: nn.Module, observations: Observations, device: str) -> np.ndarray:
    """Return Q(s, ·), of shape (N, A), for states in which the agent has to act."""
    values: np.ndarray = network(observations.convert_to_inputs(device)).cpu().numpy()
    max_values = values.max(axis=1)
    if not np.isfinite(max_values).all():
        invalid_values = values[~np.isfinite(max_values)][0]
        raise DivergenceError(f"no legal action has a finite Q-value, got {invalid_values}")
    return values


def q_values(network: nn.Module, states: Sequence[State], device: str) -> np.ndarray:
    return compute_q_values(network, stack_states(states), device)
