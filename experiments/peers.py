"""Stable-Baselines3 and SBX with their authors' settings, under the lab's solved criterion."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from peer_timing import IntervalTimer, pad_batches
from pixels import RandomActionWrapper
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import ddqn_lab as lab
from ddqn_lab.envs.checks import QFunction
from ddqn_lab.envs.factory import EnvFactory
from ddqn_lab.learning.networks import compute_q_values
from ddqn_lab.runtime import configure_torch

# RL Baselines3 Zoo's tuned DQN settings. All use a 256-256 network.
ZOO_SETTING_NAMES = (
    "learning_rate", "batch_size", "buffer_size", "learning_starts", "gamma",
    "target_update_interval", "train_freq", "gradient_steps", "exploration_fraction",
    "exploration_final_eps", "steps",
)  # fmt: skip
ZOO_SETTINGS = {
    "CartPole-v1": (2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04, 50_000),
    "Acrobot-v1": (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1, 100_000),
    "MountainCar-v0": (4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07, 120_000),
    "LunarLander-v3": (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1, 100_000),
}
PONG_ID = "ale_py:PongNoFrameskip-v4"
ZOO_ATARI_SETTINGS: dict[str, Any] = dict(  # with half its buffer, which then fits in 4 GB
    buffer_size=50_000,
    learning_rate=1e-4,
    batch_size=32,
    learning_starts=100_000,
    target_update_interval=1000,
    train_freq=4,
    exploration_fraction=0.1,
    exploration_final_eps=0.01,
)


def build_sb3(env: str, **settings: Any) -> tuple[Any, QFunction]:
    model = DQN("MlpPolicy", env, device="cpu", **settings)
    return model, partial(compute_q_values, model.q_net.q_net, device="cpu")


def build_sbx(env: str, **settings: Any) -> tuple[Any, QFunction]:
    from sbx import DQN

    model = DQN("MlpPolicy", env, **settings)
    policy = model.policy
    # qf.apply is compiled. The train state's apply_fn is not, and is 80 times slower.
    return model, pad_batches(lambda inputs: policy.qf.apply(policy.qf_state.params, inputs))


def measure_time_to_solve(
    peer: str, config: lab.Config, intervals: Sequence[int], steps: int | None = None
) -> dict[int, dict[str, Any]]:
    """Train `peer` with the Zoo's settings on `config`'s task. Return a result per interval."""
    settings: dict[str, Any] = dict(zip(ZOO_SETTING_NAMES, ZOO_SETTINGS[config.env], strict=True))
    budget = settings.pop("steps")
    with configure_torch(config), EnvFactory(config, None) as factory:
        timer = IntervalTimer(factory, intervals)
        build = {"sb3": build_sb3, "sbx": build_sbx}[peer]
        network = {"net_arch": [256, 256]}
        model, q = build(config.env, seed=config.seed, policy_kwargs=network, **settings)
        timer.compile_evaluation(q)
        model.learn(steps or budget, lambda *_: timer.record_steps(q, model.num_timesteps))
        return timer.finalize(model.num_timesteps)


def build_matched_sb3(config: lab.Config, weight_decay: float = 0) -> Any:
    """Stable-Baselines3's DQN with the settings of a config whose ε is constant."""
    optimizer = {"rmsprop": torch.optim.RMSprop, "adam": torch.optim.Adam}[config.optimizer]
    return build_sb3(
        config.env,
        seed=config.seed,
        policy_kwargs=dict(
            net_arch=list(config.hidden),
            optimizer_class=optimizer,
            optimizer_kwargs=dict(weight_decay=weight_decay),
        ),
        learning_rate=config.lr,
        gamma=config.gamma,
        buffer_size=config.buffer_size,
        learning_starts=config.warmup,
        batch_size=config.batch_size,
        train_freq=1,
        target_update_interval=config.sync_every,
        max_grad_norm=config.max_grad_norm,
        exploration_initial_eps=config.epsilon_end,
        exploration_final_eps=config.epsilon_end,
    )[0]


def train_sb3_on_pong(seed: int, minutes: float) -> dict[str, Any]:
    """Train for `minutes` on all cores, and score as in Mnih and others (2015)."""
    env = VecFrameStack(make_atari_env(PONG_ID, seed=seed), 4)
    model = DQN("CnnPolicy", env, seed=seed, device="cpu", **ZOO_ATARI_SETTINGS)
    end = time.perf_counter() + 60 * minutes
    model.learn(10_000_000, callback=lambda *_: time.perf_counter() < end)

    game: Any = gym.wrappers.AtariPreprocessing(gym.make(PONG_ID))
    game = gym.wrappers.FrameStackObservation(game, 4)
    game = RandomActionWrapper(gym.wrappers.TimeLimit(game, 4500), 0.05)
    config = lab.Config(seed=1000 + seed, eval_episodes=30)
    network = torch.nn.Sequential(model.q_net.features_extractor, model.q_net.q_net)
    score = lab.evaluate(network, config, lambda: game)  # both divide pixels by 255
    return dict(score=score.return_mean, minutes=minutes, steps=model.num_timesteps)
