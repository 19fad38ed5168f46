"""`evaluate` and `policy`: using a trained network, or scoring any other policy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from ddqn_lab.config import Config
from ddqn_lab.envs.factory import EnvFactory, MakeEnv
from ddqn_lab.envs.instance import Env, EnvInstance
from ddqn_lab.envs.spaces import IdentityEncoder, Observations
from ddqn_lab.errors import InputError
from ddqn_lab.evaluation.episodes import Evaluator, Score, compute_score
from ddqn_lab.learning.networks import compute_q_values, get_metadata
from ddqn_lab.runtime import FINAL_STREAM, configure_torch

type Policy = Callable[[Any], Any]  # from an observation to an action


def evaluate(network: nn.Module | Policy, config: Config, make_env: MakeEnv | None = None) -> Score:
    """Score a network, or a function from an observation to an action, on the final episodes."""
    if not isinstance(network, nn.Module):
        return evaluate_function(network, config, make_env)
    metadata = get_metadata(network)
    if metadata.is_from_factory and not make_env and config.env in ("", Config.env):
        raise InputError("the network was trained on a factory, got make_env=None; pass make_env")
    with configure_torch(config), EnvFactory(config, make_env, metadata.encoder_class) as factory:
        q = partial(compute_q_values, network.eval(), device=config.device)
        evaluator = Evaluator(factory, metadata.validate_instance)
        return compute_score(evaluator.run_episodes(q, [FINAL_STREAM], [config.eval_episodes]))


def evaluate_function(function: Policy, config: Config, make_env: MakeEnv | None) -> Score:
    if not callable(function):
        raise InputError(f"evaluate takes a network or a function, got {function!r}")
    if not make_env and not config.env:
        raise InputError("the config is that of a factory, got make_env=None; pass make_env")

    def compute_values(observations: Observations) -> np.ndarray:
        """Return 1 for the function's action, and 0 for the others."""
        instance = evaluator.instance
        actions = [function(item) for item in observations.arrays[0].ravel()]
        for action in actions:
            if np.ndim(action) or action not in instance.actions:
                space = instance.env.action_space
                raise InputError(f"the policy must return an action in {space}, got {action!r}")
        return np.equal.outer(np.array(actions), np.array(instance.actions))

    with configure_torch(config), EnvFactory(config, make_env, IdentityEncoder) as factory:
        evaluator = Evaluator(factory, validate=lambda _: None)
        episodes = evaluator.run_episodes(compute_values, [FINAL_STREAM], [config.eval_episodes])
    return compute_score(episodes)._replace(q_predicted=math.nan)


def policy(network: nn.Module, env: Env) -> Callable[[Any], np.integer]:
    """Return the greedy policy, from an observation of `env` to an action that `env` accepts."""
    metadata = get_metadata(network.eval())
    instance = EnvInstance(env, make_encoder=metadata.encoder_class)
    device = str(next(network.parameters()).device)

    def select_action(observation: Any) -> np.integer:
        if not instance.actions:  # by now the caller has reset `env`, so its spaces are final
            instance.read_spaces()
        metadata.validate_instance(instance)
        observations = instance.encoder.stack_rows([instance.encoder.encode(observation)])
        return instance.actions[int(compute_q_values(network, observations, device).argmax())]

    return select_action
