"""The conv nets of atari.py."""

from typing import Any

import ale_py
import torch
from torch import Tensor, nn

import ddqn_lab as lab


class ChannelsLast(nn.Module):
    """Copies the frames once into the memory layout in which convs are fastest."""

    def forward(self, states: Tensor) -> Tensor:
        return states.permute(0, 2, 3, 1).contiguous()  # (B, frames, H, W) to (B, H, W, frames)


class BackgroundSubtraction(nn.Module):
    """Subtracts the mean frame of the first 1,000 batches, which leaves the moving objects."""

    background: Tensor  # (H, W, frames)
    batches: Tensor  # the number averaged so far

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("background", torch.zeros(shape))
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, states: Tensor) -> Tensor:
        if self.training and self.batches < 1000:
            self.batches += 1
            mean = states.mean(dim=(0, 3)).unsqueeze(2)  # (H, W, 1)
            self.background += (mean - self.background) / self.batches
        return (states - self.background).permute(0, 3, 1, 2)  # Conv2d takes (B, C, H, W)


class SpatialPyramidMaxPool(nn.Module):
    """Each feature's maximum over 9 regions of the screen, and over all of it.

    The global maximum is invariant to translation.
    """

    def forward(self, features: Tensor) -> Tensor:
        regions = nn.functional.max_pool2d(features, 3, stride=2)  # (B, C, 7, 7) to (B, C, 3, 3)
        global_max = nn.functional.max_pool2d(regions, 3)  # (B, C, 1, 1)
        return torch.cat([regions.flatten(1), global_max.flatten(1)], dim=1)


class JoystickHead(nn.Linear):
    """A dueling head in which UPLEFT, UPFIRE and UP share an advantage term for UP."""

    terms: Tensor  # (outputs, A): the weight of each output in each action's value

    def __init__(self, feature_count: int, action_count: int) -> None:
        advantages = torch.eye(action_count)
        if action_count == 18:  # the full action set, in the emulator's order
            names = list(ale_py.Action.__members__)[:18]
            components = "UP", "DOWN", "LEFT", "RIGHT", "FIRE"
            shared = torch.tensor([[item in name for name in names] for item in components])
            advantages = torch.cat([advantages / 4, shared])
        advantages -= advantages.mean(dim=1, keepdim=True)
        super().__init__(feature_count, 1 + len(advantages))
        self.register_buffer("terms", torch.cat([torch.ones(1, action_count), advantages / 2]))
        nn.init.normal_(self.weight, std=0.002)  # the default would exceed the action gaps
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) @ self.terms


def build_conv_block(input_channels: int, channels: int, **options: Any) -> list[nn.Module]:
    normalization = nn.GroupNorm(1, channels)  # LayerNorm for images
    return [nn.Conv2d(input_channels, channels, **options), normalization, nn.ReLU()]


def build_conv_net(shape: tuple[int, ...], action_count: int) -> nn.Module:
    """Return the network for the frame size in `shape`. The convs of each end at 7 × 7."""
    match shape:
        case (4, 42, 42):
            layers = [
                ChannelsLast(),
                BackgroundSubtraction((42, 42, 4)),
                *build_conv_block(4, 16, kernel_size=6, stride=4, bias=False),
                *build_conv_block(16, 48, kernel_size=4),
            ]
            channels, hidden_size = 48, 256
        case (4, 84, 84):  # the convs of Mnih and others (2015)
            layers = [
                ChannelsLast(),
                BackgroundSubtraction((84, 84, 4)),
                *build_conv_block(4, 32, kernel_size=8, stride=4, bias=False),
                *build_conv_block(32, 64, kernel_size=4, stride=2),
                *build_conv_block(64, 64, kernel_size=3),
            ]
            channels, hidden_size = 64, 512
        case (42, 40, 4):  # a model of a -v0 id
            layers = [
                BackgroundSubtraction(shape),
                *build_conv_block(4, 16, kernel_size=4, stride=4, bias=False),
                *build_conv_block(16, 48, kernel_size=4),
            ]
            channels, hidden_size = 48, 256
        case _:
            raise lab.InputError(f"size must be 42 or 84, got frames of shape {shape}")
    network = lab.ScaledValues(  # a point is 1 in one game and 100 in another
        *layers,
        SpatialPyramidMaxPool(),
        nn.Linear(channels * 10, hidden_size),
        nn.LayerNorm(hidden_size),
        nn.ReLU(),
        JoystickHead(hidden_size, action_count),
    )
    return network.to(memory_format=torch.channels_last)
