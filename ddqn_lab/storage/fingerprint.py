"""The `setup` checksum, which distinguishes runs that differ in code and not in settings."""

import inspect
import linecache
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn

from ddqn_lab.envs.instance import EnvInstance, iterate_wrappers
from ddqn_lab.envs.spaces import ObservationEncoder
from ddqn_lab.learning.networks import mlp
from ddqn_lab.learning.normalization import Scaled


def compute_fingerprint(
    envs: Sequence[EnvInstance], network: nn.Module | None, hooks: Sequence[Any]
) -> str:
    """Hash the source files that define the environment, the network and the hooks."""
    modules = list(network.modules()) if network else []
    layers = [envs[0], *iterate_wrappers(envs[0].env), envs[0].env.unwrapped]
    objects = [mlp, Scaled, ObservationEncoder, *layers, *modules, *hooks]
    functions = [function for item in objects for function in iterate_functions(item)]
    filenames = dict.fromkeys(function.__code__.co_filename for function in functions)
    sources = [read_source(filename) for filename in filenames]
    names = [(function.__qualname__, function.__code__.co_firstlineno) for function in functions]
    partials = [hook for hook in hooks if isinstance(hook, partial)]
    arguments = [get_scalars(dict(enumerate(hook.args)) | hook.keywords) for hook in partials]
    # An attribute that differs between instances was drawn at random, and is no parameter.
    parameters = sorted(set.intersection(*map(describe_parameters, envs)))
    module_settings = [module.extra_repr() for module in modules]
    text = repr([sources, names, arguments, parameters, module_settings])
    return f"{zlib.crc32(text.encode()):08x}"


def describe_parameters(env: EnvInstance) -> set[str]:
    return {
        repr((depth, item))
        for depth, attributes in enumerate(env.initial_attributes)
        for item in get_scalars(attributes)
    }


def get_scalars(values: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """Other values may be large, or have a repr that changes between processes."""
    return [item for item in values.items() if isinstance(item[1], int | float | str)]


def iterate_functions(item: Any) -> Iterator[Any]:
    """Yield the function that `item` is, or the methods of its class and of the base classes."""
    if isinstance(item, partial):
        yield from iterate_functions(item.func)
    elif inspect.isfunction(item) or inspect.ismethod(item):
        yield inspect.unwrap(item)
    else:
        for base in inspect.getmro(item if inspect.isclass(item) else type(item)):
            yield from filter(inspect.isfunction, base.__dict__.values())


def read_source(filename: str) -> str:
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))  # which also has the cells of a notebook
