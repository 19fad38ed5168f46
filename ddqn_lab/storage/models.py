"""model.pt: writing it with result.json, and loading its network."""

from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor, nn

from ddqn_lab.config import Config
from ddqn_lab.envs.checks import read_spaces
from ddqn_lab.envs.factory import EnvFactory, MakeEnv
from ddqn_lab.errors import InputError
from ddqn_lab.evaluation.selection import BestModel, convert_to_dict
from ddqn_lab.learning.networks import MakeNetwork, NetworkMetadata, build_network
from ddqn_lab.runtime import configure_torch
from ddqn_lab.storage.directory import RunDirectory, encode_json, read_archive, write_archive
from ddqn_lab.storage.migrations import ENCODERS, Saved, get_identity_statistics, migrate_model

MODEL_FORMAT = 2


class RunMetadata(TypedDict):
    """The keys that model.pt, result.json and checkpoint.pt have in common."""

    config: dict[str, Any]
    task: str  # the environment's id or class name
    spaces: tuple[tuple[int, ...], int] | None
    layout: str | None
    preprocessing: int
    setup: str
    init_from: str | None
    custom: bool
    custom_eval_env: bool
    custom_vector_env: bool


def save_model(
    directory: RunDirectory, best: BestModel, metadata: RunMetadata, summary: dict[str, Any]
) -> None:
    selection = convert_to_dict(best)
    weights = selection.pop("weights")
    for name, value in weights.items():
        weights[name] = value.cpu() if isinstance(value, Tensor) else value
    model = {**metadata, "format": MODEL_FORMAT, "weights": weights, "selection": selection}
    directory.write_atomically(
        {
            "model.pt": partial(write_archive, model),
            "result.json": lambda file: file.write(encode_json({**summary, **metadata})),
        }
    )


def read_model(path: str | Path) -> Saved:
    """Read a model.pt, given its path or its run's directory."""
    path = Path(path).expanduser()
    path = path / "model.pt" if path.is_dir() else path
    return migrate_model(read_archive(path, MODEL_FORMAT, key="weights"))


def get_saved_metadata(saved: Saved) -> NetworkMetadata:
    return NetworkMetadata(saved["spaces"], saved["layout"], ENCODERS[saved["preprocessing"]])


def get_preprocessing_version(metadata: NetworkMetadata) -> int:
    return next(version for version, item in ENCODERS.items() if item is metadata.encoder_class)


def restore_config(saved_settings: Saved, has_make_env: bool, **settings: Any) -> Config:
    """Return the config in a saved file, with `settings` on top."""
    unknown = saved_settings.keys() - {setting.name for setting in fields(Config)}
    if unknown:
        raise InputError(f"the model is from newer or edited code, with the settings {unknown}")
    env_id = saved_settings.get("env", Config.env)
    if not has_make_env and "env" not in settings:
        if not env_id:
            raise InputError("the model was trained on a factory; pass the same make_env in Python")
        if ":" in env_id:  # gym.make imports the module, and a file must not choose what code runs
            raise InputError(f"to let the environment's module be imported, add `env={env_id!r}`")
    if settings.get("env_kwargs"):
        settings["env_kwargs"] = (saved_settings.get("env_kwargs") or {}) | settings["env_kwargs"]
    return Config(**saved_settings | settings)


def load_weights(network: nn.Module, weights: Saved) -> None:
    try:
        network.load_state_dict(get_identity_statistics(network) | weights)
    except RuntimeError as error:
        raise InputError(f"the saved weights do not fit this network\n{error}") from error


def load(
    path: str | Path,
    make_env: MakeEnv | None = None,
    make_network: MakeNetwork | None = None,
    **settings: Any,
) -> tuple[nn.Module, Config]:
    """Return the network in a model.pt or a run's directory, and its config with `settings`."""
    model = read_model(path)
    local_settings = {"device": "cpu", "threads": 1, "vectorization_mode": "sync"}
    config = restore_config(model["config"], bool(make_env), **local_settings | settings)
    if model["custom"] and not make_network:
        raise InputError(f"{path} holds a custom network, got make_network=None")
    metadata = get_saved_metadata(model)
    env_config = replace(config, max_episode_steps=None)  # only the spaces matter here
    with (
        configure_torch(config),
        EnvFactory(env_config, make_env, metadata.encoder_class) as factory,
    ):
        instance = factory.create_instance()
        read_spaces(instance)
        metadata.validate_instance(instance)
        network = build_network(config, instance, make_network)
    load_weights(network, model["weights"])
    return network, config
