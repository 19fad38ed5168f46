"""Checks before training: Gymnasium's API, and whether instances are independent and alike."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ddqn_lab.envs.instance import EnvInstance, iterate_wrappers
from ddqn_lab.envs.spaces import Observations, Row
from ddqn_lab.errors import InputError
from ddqn_lab.runtime import preserve_global_generators

type QFunction = Callable[[Observations], np.ndarray]  # to Q-values (N, A)
PROBE_STEPS = 20
PROBE_REPEATS = 4  # so that nondeterminism is rarely mistaken for shared state
API_MESSAGE = (
    "the environment must follow Gymnasium's API: reset(seed, options) returns (observation, info),"
    " and step(action) returns (observation, reward, terminated, truncated, info)"
)


class ApiChecker(gym.Wrapper[Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        signature = inspect.signature(self.env.reset)
        try:
            signature.bind(seed=seed, options=options)
        except TypeError:
            raise InputError(f"{API_MESSAGE}; got reset{signature}") from None
        return self.validate_result("reset", self.env.reset(seed=seed, options=options), 2)

    def step(self, action: Any) -> Any:
        return self.validate_result("step", self.env.step(action), 5)

    def validate_result(self, method: str, result: Any, length: int) -> Any:
        has_length = isinstance(result, tuple) and len(result) == length
        if not has_length or not isinstance(result[-1], dict):
            raise InputError(f"{API_MESSAGE}; {method} returned {result!r}")
        return result


@contextmanager
def enter_probe_mode(instance: EnvInstance) -> Iterator[None]:
    """Check the API of `instance`, and record no videos, until exit."""
    wrappers = [instance, *iterate_wrappers(instance.env)]
    # The checker goes beneath Gymnasium's wrappers, which would fail first, with a vague error.
    parent = next(
        wrapper
        for wrapper in wrappers
        if wrapper is wrappers[-1] or not type(wrapper.env).__module__.startswith("gymnasium.")
    )
    with ExitStack() as stack:

        def set_temporarily(wrapper: Any, name: str, value: Any) -> None:
            stack.callback(setattr, wrapper, name, getattr(wrapper, name))
            setattr(wrapper, name, value)

        set_temporarily(parent, "env", ApiChecker(parent.env))
        for wrapper in wrappers:
            if isinstance(wrapper, gym.wrappers.RecordVideo):
                for name in "episode_trigger", "step_trigger":
                    set_temporarily(wrapper, name, None)
                for name in "episode_id", "step_id":
                    set_temporarily(wrapper, name, getattr(wrapper, name))
        yield


def read_spaces(instance: EnvInstance) -> None:
    with enter_probe_mode(instance):
        instance.reset(seed=0)


class ProbeStep(NamedTuple):
    row: Row
    reward: float
    next_row: Row
    has_ended: bool


def generate_probe_steps(instance: EnvInstance, q: QFunction, seed: int) -> Iterator[ProbeStep]:
    """Yield `PROBE_STEPS` steps of seeded, random, legal actions."""
    rng = np.random.default_rng(seed)
    row = instance.reset(seed)
    for _ in range(PROBE_STEPS):
        legal_actions = np.flatnonzero(q(instance.encoder.stack_rows([row]))[0] > -np.inf)
        next_row, reward, terminated, truncated, _ = instance.step(int(rng.choice(legal_actions)))
        yield ProbeStep(row, reward, next_row, terminated or truncated)
        row = instance.reset() if terminated or truncated else next_row


def probe_instance(
    instance: EnvInstance, q: QFunction, other: EnvInstance | None = None
) -> list[ProbeStep]:
    """Return a few seeded steps of `instance`, with a step of `other` after each."""
    steps = []
    with ExitStack() as stack:
        for item in filter(None, [instance, other]):
            stack.enter_context(enter_probe_mode(item))
        other_steps = generate_probe_steps(other, q, seed=1) if other else iter(())
        for step in generate_probe_steps(instance, q, seed=0):
            steps.append(step)
            with preserve_global_generators():  # instances may share these, and nothing else
                next(other_steps, None)
    return steps


def record_trajectory(
    instance: EnvInstance, q: QFunction, other: EnvInstance | None = None
) -> list[tuple[float, list[bytes]]]:
    """Return `probe_instance`'s steps in a form that `==` compares."""
    return [
        (step.reward, [array.tobytes() for array in step.row + step.next_row])
        for step in probe_instance(instance, q, other)
    ]


class InstanceReport(NamedTuple):
    shares_state: bool = False  # a step of one instance changes another
    instances_differ: bool = False  # each instance repeats a seed, but in its own way


def compare_instances(
    env: EnvInstance,
    other: EnvInstance,
    peers: Sequence[EnvInstance],
    q: QFunction,
) -> InstanceReport:
    """Test whether `env` shares state with `other`, and is another task than `peers`."""
    expected = record_trajectory(env, q)
    for _ in range(PROBE_REPEATS):
        try:
            is_independent = record_trajectory(env, q, other) == expected
        except Exception:  # such as a step after the other instance has ended the episode
            is_independent = False
        if record_trajectory(env, q) != expected:
            return InstanceReport()  # not deterministic, so a difference would prove nothing
        if is_independent:
            differ = any(record_trajectory(peer, q) != expected for peer in peers)
            return InstanceReport(instances_differ=differ)
    return InstanceReport(shares_state=True)
