"""`Callback`, and the subclasses that report a run's progress."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from ddqn import reaches_threshold
from ddqn_lab.errors import InputError

if TYPE_CHECKING:
    from ddqn_lab.training.trainer import Trainer, TrainResult

COLUMNS = {  # the first columns of metrics.csv: (printed width, printed format)
    "step": (15, ""),
    "seconds": (8, ".1f"),
    "epsilon": (8, ".2f"),
    "loss": (9, ".3g"),
    "return": (9, ".2f"),
    "q_predicted": (12, ".2f"),
    "q_actual": (9, ".2f"),
    "train_return": (13, ".2f"),
    "episodes": (9, ".0f"),
    "standard_error": (15, ".3g"),
}
PROGRESS_SECONDS = 5  # between lines during a long evaluation


class Callback:
    """Receives the events of a run. Override any method."""

    trainer: Trainer  # set before `on_training_start`

    def on_training_start(self, trainer: Trainer) -> None:
        pass

    def on_iteration_end(self) -> None:
        """Called after each iteration of the loop, and after its evaluation if it has one."""

    def on_evaluation_step(self) -> None:
        """Called before each forward pass of an evaluation."""

    def on_evaluation(self, metrics: dict[str, float]) -> bool | None:
        """Called with each row of metrics. Return False to stop the run."""
        return None

    def on_warning(self, message: str) -> None:
        pass

    def on_training_end(self, result: TrainResult, error: BaseException | None) -> None:
        """Called once, however the run ends. `error` is the exception that ended it, if any."""


class ConsoleLogger(Callback):
    """Passes a header, each row, warnings and a summary to `log`, as lines of text."""

    def __init__(self, log: Callable[[str], object], out: str | Path | None) -> None:
        self.log = log
        self.out = out
        self.last_activity_time = time.perf_counter()

    def on_training_start(self, trainer: Trainer) -> None:
        config = trainer.config
        method = "Twin DQN" if config.twin else "Double DQN" if config.double else "DQN"
        task = config.env or trainer.evaluator.instance.env.unwrapped
        goal = trainer.evaluator.goal
        goal_text = "no goal" if goal == math.inf else f"goal {goal:g}"
        steps = trainer.collector.steps
        resume_text = f", resumed at step {steps}" if steps else ""
        self.log(f"{method} on {task}, {goal_text}, output in {self.out}{resume_text}")
        self.log(" ".join(name.rjust(width) for name, (width, _) in COLUMNS.items()))

    def on_iteration_end(self) -> None:
        self.last_activity_time = time.perf_counter()

    def on_evaluation_step(self) -> None:
        if time.perf_counter() - self.last_activity_time > PROGRESS_SECONDS:
            self.last_activity_time = time.perf_counter()
            self.log(f"{'evaluating':>15} {self.trainer.get_seconds():8.1f}")

    def on_evaluation(self, metrics: dict[str, float]) -> None:
        row = metrics | {"step": f"{metrics['step']}/{self.trainer.config.steps}"}
        cells = [f"{row[name]:>{width}{spec}}" for name, (width, spec) in COLUMNS.items()]
        self.log(" ".join(cells) + ("  cut" if self.trainer.latest_score.cut else ""))

    def on_warning(self, message: str) -> None:
        self.log(f"warning: {message}")

    def on_training_end(self, result: TrainResult, error: BaseException | None) -> None:
        if not error:
            self.log(f"\n{format_summary(result, self.trainer.evaluator.goal)}")


def format_summary(result: TrainResult, goal: float) -> str:
    if result.solved:
        status = "Solved"
    elif goal == math.inf:
        status = "Finished"
    elif reaches_threshold(result.score.return_mean, goal):
        status = "Too close to call"
    else:
        status = "Not solved"
    return f"{status} after {result.steps} steps and {result.seconds:.1f} s: {result.score}"


class TensorBoardLogger(Callback):
    def __init__(self, directory: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise InputError(
                "tensorboard=True needs its package: pip install tensorboard"
            ) from error
        self.writer_class = SummaryWriter
        self.directory = directory

    def on_training_start(self, trainer: Trainer) -> None:
        # On resume, `purge_step` hides the earlier events that the run is about to repeat.
        purge_step = trainer.get_evaluated_steps() + 1
        self.writer = self.writer_class(str(self.directory), purge_step=purge_step)

    def on_evaluation(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name != "step" and not math.isnan(value):
                self.writer.add_scalar(name, value, metrics["step"])
        self.writer.flush()

    def on_training_end(self, result: TrainResult, error: BaseException | None) -> None:
        self.writer.close()


class ProgressBar(Callback):
    """Shows the steps, their rate, the time remaining and the latest return."""

    def on_training_start(self, trainer: Trainer) -> None:
        self.bar = tqdm(
            initial=trainer.collector.steps,
            total=trainer.config.steps,
            unit="step",
            unit_scale=True,
            smoothing=0,  # the mean rate, which includes the pauses for evaluation
            leave=False,
            dynamic_ncols=True,
        )

    def on_iteration_end(self) -> None:
        self.bar.update(self.trainer.collector.steps - self.bar.n)

    def on_evaluation(self, metrics: dict[str, float]) -> None:
        if not math.isnan(metrics["return"]):
            self.bar.set_postfix_str(f"return {metrics['return']:.4g}")

    def on_training_end(self, result: TrainResult, error: BaseException | None) -> None:
        self.bar.close()
