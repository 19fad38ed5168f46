"""checkpoint.pt: all the state of a run, so that it can be resumed."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddqn_lab.config import OUTPUT_FIELDS, Config
from ddqn_lab.envs.spaces import ObservationEncoder, State
from ddqn_lab.errors import InputError
from ddqn_lab.storage.directory import RunDirectory, read_archive, write_archive
from ddqn_lab.storage.migrations import Saved, migrate_checkpoint
from ddqn_lab.storage.models import RunMetadata, restore_config

CHECKPOINT_FORMAT = 2
CHANGEABLE_FIELDS = (
    "steps", "goal", "eval_every", "row_episodes", "device", "threads", *OUTPUT_FIELDS,
)  # fmt: skip
MAX_COPIED_BYTES = 2**26
SAME_PROGRAM = "resume it with the program that started it"
TYPE_KEY = "ddqn_type"  # marks a dict that stands for a type that `weights_only=True` rejects


def encode_state(value: Any) -> Any:
    """Convert a state dict to tensors and built-in types. Arrays are not copied."""
    if isinstance(value, State):
        parts = [torch.tensor(array.ravel().view(np.uint8)) for array in value.get_row()]
        return {TYPE_KEY: "state", "bytes": parts}
    if isinstance(value, ObservationEncoder):
        return {TYPE_KEY: "encoder"}
    if isinstance(value, np.ndarray):
        return {TYPE_KEY: "array", "tensor": torch.from_numpy(np.ascontiguousarray(value))}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {encode_state(key): encode_state(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(encode_state, value))
    if isinstance(value, tuple):
        return tuple(map(encode_state, value))
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, int | float | str | bytes | None):
        return value
    raise InputError(f"a state_dict must hold tensors, arrays or built-in types, got {value!r}")


def decode_state(value: Any, encoder: ObservationEncoder) -> Any:
    """Invert `encode_state`. Large arrays stay mapped from the file, and all else is copied."""
    match value:
        case {"ddqn_type": "state"}:
            pairs = zip(value["bytes"], encoder.parts, strict=True)
            row = [
                item.numpy().view(part.dtype).reshape(part.frame_count, -1) for item, part in pairs
            ]
            return State(encoder.stack_rows([row]), 0)
        case {"ddqn_type": "encoder"}:
            return encoder
        case {"ddqn_type": "array"}:
            array = value["tensor"].numpy()
            return array if array.nbytes > MAX_COPIED_BYTES else array.copy()
        case dict():
            return {key: decode_state(item, encoder) for key, item in value.items()}
        case list() | tuple():
            return type(value)(decode_state(item, encoder) for item in value)
        case _:
            return copy.deepcopy(value)


def describe_unsaved_state(components: Sequence[object]) -> str | None:
    """Name a user's subclass that assigns attributes which no `state_dict` knows of."""
    for component in components:
        name = type(component).__name__
        if not hasattr(component, "state_dict"):
            return f"{name} has no state_dict and load_state_dict"
        classes = inspect.getmro(type(component))
        index = next(index for index, cls in enumerate(classes) if "state_dict" in cls.__dict__)
        attributes = get_assigned_attributes(classes[:index])
        unsaved = attributes - get_assigned_attributes(classes[index:])
        if unsaved:
            return f"{name} needs state_dict and load_state_dict for {', '.join(sorted(unsaved))}"
    return None


def get_assigned_attributes(classes: tuple[type, ...]) -> set[str]:
    return {name for cls in classes for name in cls.__dict__.get("__static_attributes__", ())}


def save_checkpoint(
    directory: RunDirectory, metadata: RunMetadata, components: Sequence[object], state: Saved
) -> None:
    checkpoint = {
        **metadata,
        "format": CHECKPOINT_FORMAT,
        "components": [type(component).__name__ for component in components],
        "unsaved_state": describe_unsaved_state(components),
        "trainer": encode_state(state),
    }
    directory.write_atomically({"checkpoint.pt": partial(write_archive, checkpoint)})


def read_checkpoint(directory: str | Path) -> Saved:
    path = Path(directory).expanduser() / "checkpoint.pt"
    checkpoint = read_archive(path, CHECKPOINT_FORMAT, key="trainer", mmap=True)
    if checkpoint["unsaved_state"]:
        raise InputError(f"cannot resume {directory}: {checkpoint['unsaved_state']}")
    return migrate_checkpoint(checkpoint)


def validate_settings(checkpoint: Saved, config: Config, steps_taken: int) -> None:
    """Raise unless a run with `config` is a continuation of the one in `checkpoint`."""
    for name, saved_value in asdict(restore_config(checkpoint["config"], True)).items():
        value = getattr(config, name)
        if name not in CHANGEABLE_FIELDS and value != saved_value:
            raise InputError(
                f"{name} cannot change on resume: it was {saved_value!r}, got {value!r}"
            )
    if config.steps < steps_taken:
        raise InputError(f"steps must be at least the {steps_taken} taken, got {config.steps}")


def validate_components(checkpoint: Saved, components: Sequence[object]) -> None:
    """A class that replaces another lists it in `former_names`, so that its checkpoints resume."""
    names = [type(component).__name__ for component in components]
    saved_names = checkpoint["components"]
    for component, name, saved_name in zip(components, names, saved_names, strict=True):
        if saved_name not in (name, *getattr(component, "former_names", ())):
            raise InputError(f"the run used {saved_names}, got {names}; {SAME_PROGRAM}")
