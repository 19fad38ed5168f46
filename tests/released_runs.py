"""The runs whose checkpoints commit acaee29 saved at half of their steps, in models/."""

import copy
import importlib

import gymnasium as gym
import numpy as np
import torch

FAST = dict(  # the preset at that commit, with a smaller network and buffer
    steps=1600, num_envs=16, epsilon_end=0.1, epsilon_steps=1000, max_repeat=4, n_step=8,
    batch_size=32, hidden=(8,), layer_norm=True, auto_scale=True, init_gain=4, optimizer="adam",
    lr=0.005, sync_every=8, average_steps=500, eval_every=320, buffer_size=500, warmup=100,
    eval_episodes=2,
)  # fmt: skip
SMALL = dict(steps=120, hidden=(8,), warmup=0, batch_size=4, eval_every=25, eval_episodes=2)


def make_stacked_env():
    """Return CartPole as a stack of 3 frames, each of which repeats the observation's bytes."""

    def draw_frame(observation):
        return np.resize(observation.view(np.uint8), (12, 12))

    space = gym.spaces.Box(0, 255, (12, 12), np.uint8)
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), draw_frame, space)
    return gym.wrappers.FrameStackObservation(env, 3)


def get_example_hooks(module_name, **names):
    module = importlib.import_module(module_name)
    return {hook: getattr(module, name) for hook, name in names.items()}


RUNS = {  # name: (settings, a function that returns the hooks)
    "fast": (FAST, dict),
    "twin": (SMALL | dict(twin=True, sync_every=7, average_steps=4, env="Blackjack-v1"), dict),
    "async": (SMALL | dict(num_envs=3, n_step=3, vectorization_mode="async"), dict),
    "stack": (
        SMALL | dict(num_envs=2, n_step=3, buffer_size=40, hidden=(2,)),
        lambda: dict(make_env=make_stacked_env),
    ),
    "shop": (FAST | dict(env="Shop-v0"), lambda: get_example_hooks("shop")),
    "prioritized": (SMALL, lambda: get_example_hooks("prioritized", make_agent="PrioritizedAgent")),
    "dueling": (
        SMALL | dict(steps=40, eval_every=100),
        lambda: get_example_hooks("dueling", make_network="Dueling"),
    ),
    "taxi": (
        FAST | dict(steps=640, eval_every=1000),
        lambda: get_example_hooks("taxi_legacy", make_env="make_env", make_network="MaskedNetwork"),
    ),
    "games": (
        SMALL | dict(env="MinAtar/Breakout-v0", optimizer="adam", eval_every=1000),
        lambda: (
            get_example_hooks("games", make_network="ConvNet")
            | get_example_hooks("pixels", make_agent="LinearLrDecayAgent")
        ),
    ),
    "atari": (
        SMALL
        | dict(env="Atari/Skiing-v1", vectorization_mode="vector_entry_point", num_envs=2)
        | dict(steps=40, n_step=5, max_repeat=100, max_episode_steps=15, eval_every=1000),
        lambda: importlib.import_module("atari").HOOKS,
    ),
}


def summarize_agent(trainer, row_count=None):
    """Return the counters, and sums over the weights and over each column of replay."""
    agent = getattr(trainer.agent, "agents", [trainer.agent])[0]
    agent.buffer.write_pending()
    buffer = copy.copy(agent.buffer)
    buffer.choose = np.arange
    rng = np.random.default_rng(0)  # the coefficients make a sum depend on the order

    def compute_sum(tensor):
        return float(tensor.detach().flatten().double().numpy() @ rng.random(tensor.numel()))

    networks = agent.online, agent.target
    weights = [torch.cat([item.flatten() for item in net.parameters()]) for net in networks]
    return {
        "counters": [trainer.collector.steps, agent.updates, len(buffer), buffer.position],
        "replay": list(map(compute_sum, buffer.sample(row_count or len(buffer)))),
        "weights": list(map(compute_sum, weights)),
    }
