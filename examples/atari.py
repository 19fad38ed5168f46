"""One agent for any Atari game, with hyperparameters for two CPU cores and for a GPU.

python examples/atari.py Pong [the lab's flags]
python examples/atari.py --load runs/DIR --render
"""

import sys
from pathlib import Path
from typing import Any

from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1]))  # the location of ddqn_lab in a clone
import pixels
from atari_envs import ENV_IDS, EPSILON
from atari_networks import build_conv_net
from prioritized import PrioritizedAgent

import ddqn_lab as lab

HYPERPARAMETERS: dict[str, Any] = dict(
    steps=1_400_000,
    num_envs=32,
    vectorization_mode="vector_entry_point",
    epsilon_end=0.003,  # the environment still replaces 5% of the actions
    epsilon_steps=100_000,
    max_repeat=100,  # independent random actions would never cross Freeway's road
    buffer_size=200_000,
    n_step=5,
    gamma=0.99,
    warmup=5000,
    batch_size=96,
    optimizer="adam",
    lr=0.001,
    sync_every=50,
    eval_every=200_000,
    row_episodes=1,
    eval_episodes=5,
    eval_envs=5,
)
GPU_HYPERPARAMETERS = HYPERPARAMETERS | dict(
    env_kwargs=dict(size=84),
    steps=2_560_000,
    num_envs=128,
    buffer_size=500_000,
    warmup=10_000,
    batch_size=512,
    lr=0.0007,
    sync_every=25,
    eval_every=640_000,
)
INITIAL_DISCOUNT_EXPONENT = 6


class ExecutedActionCollector(lab.Collector):
    """Stores the executed action, so that the environment's random actions are learned from too."""

    former_names = ("ActionRepeatCollector",)

    def step(self, i: int, action: int) -> lab.Transition:
        transition = super().step(i, action)
        return transition._replace(action=self.envs[i].get_wrapper_attr("executed_action"))


class AtariAgent(PrioritizedAgent, pixels.LinearLrDecayAgent):
    """Raises the discount from γ⁶ to γ, and learns the values of the ε-greedy policy.

    A short horizon has less variance, and learns sooner. The greedy policy's values would favor
    moves that one random action spoils, so the target is an expectation, as in Expected SARSA.
    """

    former_names = ("DiscountScheduleAgent",)

    def mix_in_random_action(self, _: nn.Module, __: Any, values: Tensor) -> Tensor:
        """Return (1 − p) · Q(s', a) + p · mean Q(s', ·), whose maximum is the expected value."""
        epsilon = (self.config.env_kwargs or {}).get("epsilon", EPSILON)
        probability = 1 - (1 - epsilon) ** self.config.n_step  # p: n steps have a random action
        return values.lerp(values.mean(dim=1, keepdim=True), probability)

    def get_beta(self) -> float:
        return 0.3  # a partial correction, so that rare failures keep a large weight

    def update(self, batch: lab.Batch) -> float:
        exponent = 1 + (INITIAL_DISCOUNT_EXPONENT - 1) * (1 - self.progress)
        # The hook is temporary, because a twin's target is the other twin's online network.
        with self.target.register_forward_hook(self.mix_in_random_action):
            return super().update(batch._replace(discounts=batch.discounts**exponent))


HOOKS: dict[str, Any] = dict(
    make_network=build_conv_net,
    make_agent=AtariAgent,
    make_collector=ExecutedActionCollector,
)

if __name__ == "__main__":
    flags = pixels.parse_flags(ENV_IDS)
    is_cpu = flags.get("device", "cpu") == "cpu"
    lab.main(flags, HYPERPARAMETERS if is_cpu else GPU_HYPERPARAMETERS, **HOOKS)
