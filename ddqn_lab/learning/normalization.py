"""Networks that normalize their inputs and outputs by statistics that they save."""

import math

import torch
from torch import Tensor, nn

OFFSET_RATIO = 3  # a range is far from 0 at this many of its widths
OUTLIER_RATIO = 10  # to the upper quartile of an input's magnitudes in a batch
INPUT_LIMIT = 5  # the largest magnitude of a normalized input


class ScaledValues(nn.Sequential):
    """Layers whose outputs are multiplied by a unit that is measured from the rewards."""

    largest_reward: Tensor
    value_unit: Tensor

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.register_buffer("largest_reward", torch.tensor(0.0))
        self.register_buffer("value_unit", torch.tensor(1.0))

    def forward(self, states: Tensor) -> Tensor:
        values: Tensor = super().forward(states)  # type: ignore[no-untyped-call]
        return values * self.value_unit

    def measure_rewards(self, rewards: Tensor) -> None:
        """Set the unit to a low quantile of the first rewards, or 1% of the largest if more."""
        magnitudes = rewards.abs()
        largest = magnitudes.max()
        if largest > self.largest_reward:
            if self.largest_reward == 0:
                self.value_unit.copy_(magnitudes[magnitudes > 0].quantile(0.25))
            self.value_unit.clamp_(min=largest / 100)
            self.largest_reward.copy_(largest)


class Scaled(ScaledValues):
    """`ScaledValues`, with each input shifted, divided by its largest magnitude, and clamped."""

    input_offset: Tensor  # the shape of one observation, as have the next two
    largest_input: Tensor  # the largest |input − offset| so far that was no outlier
    input_scale: Tensor  # its inverse, or 0 for an input that has not varied from its offset
    input_limit: Tensor  # a scalar, which is 0 until the first batch has set the offsets

    def __init__(self, shape: tuple[int, ...], *layers: nn.Module) -> None:
        super().__init__(*layers)
        for name in "input_offset", "largest_input", "input_scale":
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("input_limit", torch.tensor(0.0))

    def forward(self, states: Tensor) -> Tensor:
        if self.training:
            self.measure_inputs(states.detach())
        inputs = states - self.input_offset
        inputs *= self.input_scale  # in place, because allocation dominates for wide inputs
        return super().forward(inputs.clamp_(-self.input_limit, self.input_limit))

    def measure_inputs(self, states: Tensor) -> None:
        if not self.input_limit:
            self.input_offset.copy_(compute_offsets(states))
            self.input_limit.fill_(INPUT_LIMIT)
        magnitudes = (states - self.input_offset).abs_()  # (B, ...)
        is_exceeded = magnitudes.amax(dim=0) > self.largest_input
        if is_exceeded.any():
            magnitudes = magnitudes[:, is_exceeded]  # (B, K): a quartile of every input is slow
            largest = self.largest_input[is_exceeded]  # (K,)
            inliers = magnitudes.masked_fill(find_outliers(magnitudes, largest), 0)
            self.largest_input[is_exceeded] = largest.maximum(inliers.amax(dim=0))
            self.input_scale.copy_((1 / self.largest_input).nan_to_num(posinf=0))


def find_outliers(magnitudes: Tensor, sparse_reference: Tensor | float = 0) -> Tensor:
    """Flag magnitudes (B, ...) far above their input's upper quartile.

    The quartile of a sparse input is 0. It is compared with `sparse_reference`, unless that is 0.
    """
    quartile = magnitudes.kthvalue(math.ceil(0.75 * len(magnitudes)), dim=0).values
    reference = quartile.where(quartile > 0, sparse_reference)
    return (magnitudes > OUTLIER_RATIO * reference) & (reference > 0)


def compute_offsets(states: Tensor) -> Tensor:
    """Return the median of each input that has an offset, and 0 for the others.

    Centering every input would slow learning on MountainCar and Acrobot. So inputs whose range
    excludes 0 are centered only if one of them is far from 0.
    """
    median = states.median(dim=0).values
    inliers = states.where(~find_outliers((states - median).abs()), median)
    low, high = inliers.aminmax(dim=0)
    distance_from_zero = torch.maximum(low, -high)
    is_far = distance_from_zero > OFFSET_RATIO * (high - low)
    has_varying_offset = (is_far & (high > low)).any()
    return median.where(distance_from_zero > 0 if has_varying_offset else is_far, 0)
