"""Networks that normalize their inputs and outputs by statistics that they save."""

import torch
from torch import Tensor, nn

MAX_AVERAGED_BATCHES = 1000  # after this many, the statistics forget exponentially
WAVE_SCALE = 0.3
DEVIATIONS = 2
MEDIAN_ROWS = 33  # of a batch; a median of all rows is slow for wide inputs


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


class InputNormalizer(nn.Module):
    """Maps each input x to asinh((x − center) / (2 · deviation)), by running statistics.

    The center is the mean of the batches' medians, and the deviation the geometric mean of their
    standard deviations, so an outlier moves neither. asinh compresses extreme values, and unlike a
    clamp keeps them distinct. An input that has never varied maps to 0.
    """

    center: Tensor  # the shape of one observation, as have the next three
    scale: Tensor
    log_deviation: Tensor
    varied_count: Tensor  # the batches in which the input has varied
    batch_count: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name in "center", "scale", "log_deviation", "varied_count":
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("batch_count", torch.tensor(0.0))

    def forward(self, states: Tensor) -> Tensor:
        if self.training:
            self.measure_inputs(states.detach())
        return ((states - self.center) * self.scale).asinh()

    def measure_inputs(self, states: Tensor) -> None:
        median = states[:MEDIAN_ROWS].median(dim=0).values
        deviation = (states - median).square().mean(dim=0).sqrt()
        has_varied = deviation > 0
        self.batch_count.add_(1).clamp_(max=MAX_AVERAGED_BATCHES)
        self.varied_count.add_(has_varied).clamp_(max=MAX_AVERAGED_BATCHES)
        self.center.lerp_(median, 1 / self.batch_count)
        log_deviation = self.log_deviation.lerp(deviation.log(), 1 / self.varied_count)
        self.log_deviation.copy_(log_deviation.where(has_varied, self.log_deviation))
        self.scale.copy_((self.varied_count > 0) / (DEVIATIONS * self.log_deviation.exp()))


class CounterNormalizer(InputNormalizer):
    """Appends sines and cosines of each input that is a whole number, and 0 for any other.

    A count may matter exactly, as in a game, and after normalization the next count is too close.
    """

    frequencies: Tensor
    FEATURES_PER_INPUT = 9

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("frequencies", torch.tensor([2, 1, 0.5, 0.25]))  # radians per count

    def forward(self, states: Tensor) -> Tensor:
        inputs = states.flatten(1).unsqueeze(2)  # (B, S, 1)
        angles = inputs * self.frequencies  # (B, S, 4)
        waves = torch.cat([angles.sin(), angles.cos()], dim=2) * (inputs.frac() == 0)
        return torch.cat([super().forward(states).view_as(inputs), WAVE_SCALE * waves], dim=2)


class Scaled(ScaledValues):
    """`ScaledValues` whose first layer is an `InputNormalizer`."""

    normalizer: nn.Module

    def __init__(self, shape: tuple[int, ...], *layers: nn.Module) -> None:
        super().__init__()
        self.normalizer = InputNormalizer(shape)
        for index, layer in enumerate(layers):  # so their keys are those of `nn.Sequential`
            self.add_module(str(index), layer)
