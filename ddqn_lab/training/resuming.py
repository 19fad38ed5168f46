"""Continuing a run from its directory, without losing what was finished after the checkpoint."""

from contextlib import suppress

from ddqn_lab.config import Config
from ddqn_lab.errors import InputError
from ddqn_lab.storage import checkpoints
from ddqn_lab.storage.directory import RunDirectory, read_summary
from ddqn_lab.storage.migrations import Saved
from ddqn_lab.storage.models import read_model
from ddqn_lab.training.trainer import Trainer

INEXACT_RESUME = (
    "replaying the latest episodes gave other observations or rewards, so the run continues with "
    "new episodes, and the environment has lost any state that it carries between episodes"
)


def open_checkpoint(
    directory: RunDirectory, config: Config, hook_flags: dict[str, tuple[str, bool]]
) -> Saved:
    if directory.path.is_dir():
        directory.lock()
    checkpoint = checkpoints.read_checkpoint(directory.path)
    checkpoints.validate_settings(checkpoint, config, get_steps_taken(checkpoint, directory))
    for key, (name, is_given) in hook_flags.items():
        if is_given != checkpoint[key]:
            article = "no" if is_given else "a"
            raise InputError(f"the run had {article} {name}; {checkpoints.SAME_PROGRAM}")
    return checkpoint


def get_steps_taken(checkpoint: Saved, directory: RunDirectory) -> int:
    """After a kill or a failed write, result.json is ahead of the checkpoint."""
    saved_steps = checkpoint["trainer"]["collector"]["steps"]
    return int(max(saved_steps, read_summary(directory.path).get("steps", 0)))


def get_online_weights(checkpoint: Saved) -> Saved:
    state = checkpoint["trainer"]["agent"]
    weights: Saved = state.get("agents", [state])[0]["online"]
    return weights


def restore_trainer(trainer: Trainer, checkpoint: Saved, directory: RunDirectory) -> list[str]:
    """Load `checkpoint` into `trainer`, and return warnings of how the run will differ."""
    checkpoints.validate_components(checkpoint, trainer.get_components())
    encoder = trainer.collector.observations.encoder
    is_exact = trainer.load_state_dict(checkpoints.decode_state(checkpoint["trainer"], encoder))
    warnings = [] if is_exact else [INEXACT_RESUME]
    with suppress(InputError):  # if model.pt is missing or damaged, the checkpoint has a copy
        model = read_model(directory.path)
        if model["selection"]["is_final"] or model["selection"]["row_rank"] is not None:
            trainer.selector.restore_best(model["selection"] | {"weights": model["weights"]})
    saved_config = checkpoint["config"]
    best = trainer.selector.best
    if best and trainer.config.row_episodes != saved_config.get("row_episodes"):
        trainer.selector.set_best(best._replace(row_rank=None, is_final=True))  # other episodes
    if trainer.config.steps > saved_config["steps"] or trainer.config.goal != saved_config["goal"]:
        trainer.selector.is_solved = False  # the user wants more than this run has reached
    steps_taken = get_steps_taken(checkpoint, directory)
    if steps_taken > trainer.collector.steps:
        warnings.append(
            f"the checkpoint is from step {trainer.collector.steps}, so the steps and rows up to "
            f"{steps_taken} are repeated; model.pt is kept until other weights do as well"
        )
    return warnings
