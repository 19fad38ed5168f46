"""The callbacks that write a run's files. A write that fails during a run only warns."""

import csv
import io
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ddqn_lab.errors import DivergenceError, InputError
from ddqn_lab.storage.checkpoints import describe_unsaved_state, save_checkpoint
from ddqn_lab.storage.directory import RunDirectory
from ddqn_lab.storage.models import RunMetadata, save_model
from ddqn_lab.training.callbacks import COLUMNS, Callback
from ddqn_lab.training.trainer import Trainer, TrainResult

RESUME_NOTE = "Continue it with `resume=True`"


class FileSaver(Callback):
    def __init__(self, directory: RunDirectory, metadata: RunMetadata) -> None:
        self.directory = directory
        self.metadata = metadata

    @contextmanager
    def warn_on_failure(self, name: str) -> Iterator[None]:
        """The previous file remains, and the next write may succeed."""
        try:
            yield
        except InputError as error:
            message = f"no new {name}: {error}"
            if message not in self.trainer.warnings:
                self.trainer.warn(message)


class MetricsSaver(FileSaver):
    """Appends to metrics.csv, or rewrites it after a resume, a new column or a failure."""

    columns: list[str]  # of the file

    def on_training_start(self, trainer: Trainer) -> None:
        self.write_all_rows()

    def on_evaluation(self, metrics: dict[str, float]) -> None:
        with self.warn_on_failure("metrics.csv"):
            if metrics.keys() - self.columns:
                self.write_all_rows()
                return
            columns = self.columns
            self.columns = []  # until the write has succeeded
            path = self.directory.path / "metrics.csv"
            with self.directory.wrap_os_errors(), open(path, "ab") as file:
                file.write(encode_rows([metrics], columns))
            self.columns = columns

    def write_all_rows(self) -> None:
        rows = self.trainer.metrics
        columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
        content = encode_rows([{name: name for name in columns}, *rows], columns)
        self.directory.write_atomically({"metrics.csv": lambda file: file.write(content)})
        self.columns = columns


def encode_rows(rows: Sequence[Mapping[str, object]], columns: list[str]) -> bytes:
    text = io.StringIO()
    csv.DictWriter(text, columns, restval=math.nan, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class ModelSaver(FileSaver):
    """Writes model.pt and result.json at the start, after each evaluation and at the end."""

    def on_training_start(self, trainer: Trainer) -> None:
        self.save_result(trainer.get_result(), "running")

    def on_evaluation(self, metrics: dict[str, float]) -> None:
        with self.warn_on_failure("model.pt"):
            self.save_result(self.trainer.get_result(), "running")

    def on_training_end(self, result: TrainResult, error: BaseException | None) -> None:
        if error:
            self.save_result(result, repr(error))
            error.add_note(f"The run is saved in {self.directory.path}")
        elif result.solved:
            self.save_result(result, "solved")
        else:
            is_stopped = result.steps < self.trainer.config.steps
            self.save_result(result, "stopped" if is_stopped else "out of steps")

    def save_result(self, result: TrainResult, ended: str) -> None:
        summary = dict(
            ended=ended, solved=result.solved, steps=result.steps, seconds=result.seconds
        )
        summary |= result.score._asdict() | {"warnings": result.warnings}
        save_model(self.directory, self.trainer.get_best_model(), self.metadata, summary)


class CheckpointSaver(FileSaver):
    """Writes checkpoint.pt when a run starts, every `checkpoint_seconds`, and when it ends."""

    def __init__(self, directory: RunDirectory, metadata: RunMetadata, is_current: bool) -> None:
        super().__init__(directory, metadata)
        self.is_current = is_current  # the run has resumed, with the settings in the file

    def on_training_start(self, trainer: Trainer) -> None:
        self.unsaved_state = describe_unsaved_state(trainer.get_components())
        if self.unsaved_state:
            trainer.warn(f"this run cannot be resumed: {self.unsaved_state}")
        self.save_time = time.perf_counter()
        if not self.is_current:
            self.save_checkpoint()

    def on_iteration_end(self) -> None:
        interval = self.trainer.config.checkpoint_seconds or math.inf
        if time.perf_counter() - self.save_time >= interval:
            self.save_checkpoint()

    def on_training_end(self, result: TrainResult, error: BaseException | None) -> None:
        # The previous checkpoint is better than a diverged one, or one of a half-done update.
        if not self.trainer.was_forced_to_stop(error) and not isinstance(error, DivergenceError):
            self.save_checkpoint()
        can_resume = not self.unsaved_state and (self.directory.path / "checkpoint.pt").exists()
        if error and can_resume and not isinstance(error, DivergenceError):  # it would recur
            error.add_note(RESUME_NOTE)

    def save_checkpoint(self) -> None:
        with self.warn_on_failure("checkpoint.pt"):
            state = {} if self.unsaved_state else self.trainer.state_dict()
            save_checkpoint(self.directory, self.metadata, self.trainer.get_components(), state)
        self.save_time = time.perf_counter()
