"""From the same weights and batches, ddqn and Stable-Baselines3 make the same DQN updates."""

import copy
from typing import Any

import numpy as np
import peers
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from study import publish_table
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import ddqn_lab as lab


def draw_batch(size: int) -> tuple[Tensor, ...]:
    """Return a batch with errors on both sides of δ, and gradients that get clipped."""
    state, next_state = 30 * torch.randn(2, size, 4)
    terminated = (torch.rand(size) < 0.2).float()
    return state, torch.randint(2, (size,)), 3 * torch.randn(size), next_state, terminated


def get_gradient(network: Any) -> Tensor:
    return parameters_to_vector(p.grad for p in network.parameters())


def main() -> None:
    torch.manual_seed(0)
    config = lab.Config(optimizer="adam", huber_delta=1, max_grad_norm=10)
    peer = peers.build_matched_sb3(config)
    peer.set_logger(Logger(None, []))
    agent = lab.Agent(config, lambda: copy.deepcopy(peer.q_net.q_net), np.random.default_rng())
    differences, clipped_count = [], 0
    for update in range(1, 21):
        states, actions, rewards, next_states, terminated = draw_batch(config.samples)
        batch = ReplayBufferSamples(
            states, actions[:, None], next_states, terminated[:, None], rewards[:, None]
        )
        peer.replay_buffer.sample = lambda *_, batch=batch, **__: batch
        peer.train(gradient_steps=1, batch_size=config.batch_size)
        peer._on_step()  # its own sync, on its own count
        loss = agent.update(
            lab.Batch(states, actions, rewards, next_states, config.gamma * (1 - terminated))
        )
        if update % config.sync_every == 0:
            agent.sync()
        gradient = get_gradient(peer.q_net)
        clipped_count += bool(abs(gradient.norm() - 10) < 1e-3)
        pairs: list[tuple[Any, Tensor]] = [
            (torch.tensor(loss), torch.tensor(peer.logger.name_to_value["train/loss"])),
            (get_gradient(agent.online), gradient),
            (
                parameters_to_vector(agent.online.parameters()),
                parameters_to_vector(peer.q_net.parameters()),
            ),
            (
                parameters_to_vector(agent.target.parameters()),
                parameters_to_vector(peer.q_net_target.parameters()),
            ),
        ]
        differences.append([(actual - expected).abs().max().item() for actual, expected in pairs])
    max_differences = np.max(differences, axis=0)
    assert clipped_count == 20 and max_differences.max() < 1e-5, (clipped_count, max_differences)
    header = "Loss", "Clipped gradient", "Online weights", "Target weights"
    publish_table("parity", header, [[f"{difference:.1e}" for difference in max_differences]])


if __name__ == "__main__":
    main()
