"""All knowledge of earlier releases. A file is converted to the current form as it is read."""

import math
import random
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddqn_lab.envs.spaces import ObservationEncoder, Space, is_image
from ddqn_lab.errors import InputError
from ddqn_lab.learning.normalization import Scaled

type Saved = dict[str, Any]


# Preprocessing. A model records its version, so that it always gets the inputs it was trained on.


class EncoderV3(ObservationEncoder):
    """An action mask is a plain input."""

    def find_action_mask(self) -> None:
        return None


class EncoderV2(EncoderV3):
    """An image is scaled only if the whole observation flattens to one."""

    def should_scale(self, leaf: Space) -> bool:
        return is_image(self.box) and is_image(leaf)


class EncoderV1(EncoderV3):
    """Every part is scaled if the whole observation flattens to an image."""

    def should_scale(self, leaf: Space) -> bool:
        return is_image(self.box)


ENCODERS = {1: EncoderV1, 2: EncoderV2, 3: EncoderV3, 4: ObservationEncoder}


# Normalization


def get_identity_statistics(network: nn.Module) -> dict[str, Tensor]:
    """Return buffers under which each `Scaled` changes nothing, for a model that lacks some."""
    identity_values = {"input_offset": 0, "input_limit": math.inf}
    return {
        name: torch.full_like(buffer, identity_values.get(name.rpartition(".")[-1], 1))
        for prefix, module in network.named_modules()
        if isinstance(module, Scaled)
        for name, buffer in module.named_buffers(prefix, recurse=False)
    }


# model.pt and checkpoint.pt


def migrate_metadata(saved: Saved) -> None:
    saved["config"].pop("scale_inputs", None)  # it affected only the initial weights
    saved.setdefault("preprocessing", 2 if "layout" in saved else 1)
    if saved["preprocessing"] not in ENCODERS:
        raise InputError(
            f"the file is from a newer version: preprocessing={saved['preprocessing']}"
        )
    for key in "spaces", "layout", "setup", "init_from":
        saved.setdefault(key, None)
    for key in "custom", "custom_eval_env", "custom_vector_env":
        saved.setdefault(key, False)


def describe_unranked_model() -> Saved:
    """Its rows had other episodes, so only a direct comparison can replace it."""
    return dict(score={}, row_rank=None, is_final=True, version=0)


def migrate_model(model: Saved) -> Saved:
    """The reference also writes format 1."""
    if model["format"] == 1:
        migrate_metadata(model)
        model["selection"] = describe_unranked_model()
    return model


def migrate_checkpoint(checkpoint: Saved) -> Saved:
    if checkpoint["format"] == 1:
        migrate_metadata(checkpoint)
        if state := checkpoint["trainer"]:
            if "queued_actions" in state["collector"]:  # 4.1's Atari example had a constant
                checkpoint["config"].setdefault("max_repeat", 100)
            migrate_collector(state["collector"], state.pop("episode_records"))
            migrate_trainer(state)
    return checkpoint


def migrate_collector(state: Saved, records: list[Saved | None]) -> None:
    state["records"] = [record and [record | {"total_reward": None}] for record in records]
    state["final_infos"] = []
    state.setdefault("queued_actions", [[] for _ in records])
    transitions = [transition for window in state["windows"] for transition in window]
    convert = partial(np.frombuffer, dtype=np.uint8)
    for item in *state["states"], *(item[index] for item in transitions for index in (0, 3)):
        parts = [bytearray().join(frames) for frames in item.pop("parts")]
        item["bytes"] = [torch.from_numpy(convert(part)) for part in parts]


def migrate_trainer(state: Saved) -> None:
    best = None
    for score, weights in state.pop("tracker")["models"][:1]:
        names = "return_mean", "return_std", "q_predicted", "q_actual", "episodes", "cut"
        saved_score = dict(zip(names, score, strict=True))
        best = describe_unranked_model() | dict(score=saved_score, weights=weights)
    del state["criterion"]
    state["selector"] = dict(best=best, is_solved=state.pop("solved"), used_steps=0, row_steps=0)
    state.setdefault("average", {"steps": 0, "means": {}})
    state["first_returns"] = None
    numpy_state = np.random.RandomState(0).get_state()
    state["global_rng"] |= {"numpy": numpy_state, "python": random.Random(0).getstate()}
