"""The `Trainer`, which drives the training loop, evaluates, and notifies callbacks."""

import itertools
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

import ddqn
from ddqn_lab.config import Config
from ddqn_lab.envs.checks import QFunction
from ddqn_lab.envs.spaces import Observations
from ddqn_lab.errors import DivergenceError, InputError
from ddqn_lab.evaluation.criterion import is_significantly_above_goal
from ddqn_lab.evaluation.episodes import Evaluator, Score, average_infos, compute_score
from ddqn_lab.evaluation.selection import BestModel, ModelSelector
from ddqn_lab.learning.agents import Agent, TwinAgent
from ddqn_lab.learning.averaging import WeightAverage
from ddqn_lab.learning.collector import Collector
from ddqn_lab.learning.networks import compute_q_values
from ddqn_lab.runtime import SignalHandler, get_global_rng_states, set_global_rng_states
from ddqn_lab.training import diagnostics
from ddqn_lab.training.callbacks import Callback

RESULT_NOTE = "The result so far is this exception's .result"


class TrainResult(NamedTuple):
    network: nn.Module  # the solving weights, else the best
    metrics: list[dict[str, float]]  # the rows of metrics.csv
    solved: bool
    steps: int
    seconds: float
    score: Score  # of `network`
    warnings: list[str]


class Trainer:
    def __init__(
        self,
        config: Config,
        agent: Agent | TwinAgent,
        collector: Collector,
        evaluator: Evaluator,
        shares_env_state: bool,
        has_baseline: bool,
    ) -> None:
        self.config = config
        self.agent = agent
        self.collector = collector
        self.evaluator = evaluator
        self.shares_env_state = shares_env_state  # evaluation then disturbs the training episode
        self.selector = ModelSelector(evaluator, agent.online)
        self.average = WeightAverage(agent.online, config.average_steps)
        self.metrics: list[dict[str, float]] = []
        self.warnings: list[str] = []
        self.latest_score = Score()
        self.loss = math.nan
        self.episode_count = 0  # of training, as of the last row
        # The first training returns, if they are those of a mostly random policy on the same task.
        self.first_returns: list[float] | None = [] if has_baseline else None
        self.is_stop_requested = False
        self.is_inside_iteration = False
        self.previous_seconds = 0.0  # before this run was resumed

    def run(
        self,
        losses: Iterable[float],
        callbacks: Sequence[Callback],
        signals: SignalHandler,
        stop: threading.Event | None = None,
        warnings: Sequence[str] = (),
    ) -> TrainResult:
        """Train for as long as `losses`, the loop, yields. An exception gets a `.result`."""
        self.callbacks = callbacks
        self.signals = signals
        self.stop = stop or threading.Event()
        self.start_time = time.perf_counter() - self.previous_seconds
        started_callbacks = []
        try:
            for callback in callbacks:
                callback.trainer = self
                callback.on_training_start(self)
                started_callbacks.append(callback)
            for message in warnings:
                self.warn(message)
            with signals.raise_pending_on_disconnect():
                self.train(losses)
            result = self.finalize()
        except BaseException as error:
            self.report_error(error, started_callbacks)
            raise
        try:
            for callback in callbacks:
                callback.on_training_end(result, None)
            signals.raise_pending()
        except BaseException as error:
            attach_result(error, result)
            raise
        return result

    def train(self, losses: Iterable[float]) -> None:
        # The first item is no iteration. It lets a resumed run make an evaluation that was due.
        for loss in itertools.chain([self.loss], self.track_iterations(losses)):
            self.loss = loss
            self.signals.raise_pending()
            if self.is_stopped():
                return
            period = self.collector.steps // self.config.eval_every
            if period > self.get_evaluated_steps() // self.config.eval_every:
                self.evaluate()
            for callback in self.callbacks:
                callback.on_iteration_end()
            if self.selector.is_solved or self.is_stopped():
                return
            if self.collector.steps >= self.config.steps:
                break
        if self.collector.steps > self.get_evaluated_steps():
            self.evaluate()

    def track_iterations(self, losses: Iterable[float]) -> Iterator[float]:
        self.is_inside_iteration = True
        for loss in losses:
            self.collector.finish_step(self.agent.buffer)
            self.average.update(self.agent.online, self.collector.steps)
            self.is_inside_iteration = False
            yield loss
            self.is_inside_iteration = True
        self.is_inside_iteration = False

    def is_stopped(self) -> bool:
        return self.is_stop_requested or self.stop.is_set()

    def get_evaluated_steps(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    def was_forced_to_stop(self, error: BaseException | None) -> bool:
        """Return whether a second signal interrupted an iteration, which may be half done."""
        # While a signal is still deferred, a KeyboardInterrupt came from an environment's worker.
        is_signal = not isinstance(error, Exception) and not self.signals.pending_error
        return is_signal and self.is_inside_iteration

    def get_components(self) -> list[object]:
        agent = self.agent.agents[0] if isinstance(self.agent, TwinAgent) else self.agent
        return [agent, agent.buffer, self.collector]

    def get_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    def make_q_function(self, network: nn.Module) -> QFunction:
        def compute_values(observations: Observations) -> np.ndarray:
            self.signals.raise_pending()
            for callback in self.callbacks:
                callback.on_evaluation_step()
            return compute_q_values(network, observations, self.config.device)

        return compute_values

    def create_snapshot(self) -> nn.Module:
        return self.selector.create_snapshot(self.average.get_weights(self.agent.online))

    def evaluate(self) -> None:
        """Score a snapshot of the online network, and append a row of metrics."""
        steps = self.collector.steps
        score = self.selector.evaluate(self.create_snapshot(), steps, self.make_q_function)
        self.latest_score = score
        if self.shares_env_state and score.episodes:
            self.collector.restart_episodes(self.agent.buffer)
        returns, infos = self.collector.pop_episodes()
        self.episode_count += len(returns)
        if self.first_returns is not None:
            missing_count = diagnostics.BASELINE_EPISODES - len(self.first_returns)
            self.first_returns += returns[:missing_count]
        row = {"step": steps, "seconds": self.get_seconds()}
        row |= {"epsilon": ddqn.epsilon_at(steps, self.config), "loss": self.loss}
        self.metrics.append(row | summarize_episodes(score, returns, infos))
        for callback in self.callbacks:
            should_continue = callback.on_evaluation(dict(self.metrics[-1]))
            if should_continue is not None and not should_continue:
                self.is_stop_requested = True

    def finalize(self) -> TrainResult:
        """Select and score the network of an unsolved run, and warn of what kept it unsolved."""
        if self.selector.is_solved:
            return self.get_result()
        best = self.get_best_model()
        if not self.is_stopped():
            latest = self.create_snapshot()
            best = self.selector.finalize(latest, self.collector.steps, self.make_q_function)
        behavior = diagnostics.BehaviorRecorder(self.make_q_function(best.network))
        episodes = self.evaluator.run_final_episodes(behavior)
        score = compute_score(episodes)
        solved = is_significantly_above_goal(episodes, self.evaluator.goal)
        if solved or not self.is_stopped():  # a stopped run resumes as if it had not stopped
            self.selector.set_best(best._replace(score=score, is_final=True))
        if not solved:
            self.diagnose(score, behavior)
        return self.get_result()._replace(network=best.network, score=score, solved=solved)

    def diagnose(self, score: Score, behavior: diagnostics.BehaviorRecorder) -> None:
        """Warn of the first kind of cause that applies."""
        config = self.config
        collector = self.collector
        episode_count = self.episode_count + len(collector.returns)
        counts = collector.steps, self.agent.updates, episode_count
        predictions = [score.q_predicted, *(row["q_predicted"] for row in self.metrics[-1:])]
        q_predicted = max(predictions, key=abs)
        messages = [
            *diagnostics.diagnose_schedule(config, *counts),
            *diagnostics.diagnose_values(config, q_predicted, collector.max_abs_reward),
        ]
        if not messages and not self.is_stopped():
            messages += diagnostics.diagnose_policy(score, self.first_returns or [], behavior)
        for message in messages:
            self.warn(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        for callback in self.callbacks:
            callback.on_warning(message)

    def get_best_model(self) -> BestModel:
        """Return the best evaluated network so far, or before any evaluation the current one."""
        return self.selector.best or BestModel(self.create_snapshot(), is_final=False)

    def get_result(self) -> TrainResult:
        network, score, *_ = self.get_best_model()
        progress = self.selector.is_solved, self.collector.steps, self.get_seconds()
        return TrainResult(network, self.metrics, *progress, score, self.warnings)

    def report_error(self, error: BaseException, callbacks: Sequence[Callback]) -> None:
        """Let the callbacks save what exists. No more episodes are run."""
        if isinstance(error, DivergenceError):
            steps = self.collector.steps
            error.args = (f"diverged at step {steps}: {error}. Lower lr, or look for NaN",)
        result = self.get_result()
        attach_result(error, result)
        for callback in callbacks:
            try:
                callback.on_training_end(result, error)
            except InputError as failure:  # such as a full disk, which must not hide `error`
                error.add_note(str(failure))

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent.state_dict(),
            "collector": self.collector.state_dict(),
            "selector": self.selector.state_dict(),
            "average": self.average.state_dict(),
            "global_rng": get_global_rng_states(self.config.device),
            "metrics": self.metrics,
            "loss": self.loss,
            "episode_count": self.episode_count,
            "first_returns": self.first_returns,
            "is_inside_iteration": self.is_inside_iteration,
            "seconds": self.get_seconds(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Return whether the run continues exactly. If not, it continues with new episodes."""
        self.agent.load_state_dict(state["agent"])
        self.collector.load_state_dict(state["collector"])
        self.selector.load_state_dict(state["selector"])
        self.average.restart(self.agent.online)
        self.average.load_state_dict(state["average"])
        self.metrics = state["metrics"]
        self.loss = state["loss"]
        self.episode_count = state["episode_count"]
        self.first_returns = state["first_returns"]
        self.previous_seconds = state["seconds"]
        set_global_rng_states(state["global_rng"], self.config.device)
        is_exact = self.collector.is_restored and not state["is_inside_iteration"]
        if not is_exact:
            self.collector.restart_episodes(self.agent.buffer, reseed=True)
        return is_exact


def summarize_episodes(
    score: Score, returns: list[float], infos: list[dict[str, float]]
) -> dict[str, float]:
    """Return the columns for an evaluation, and for the training episodes since the last."""
    columns = {
        "return": score.return_mean,
        "q_predicted": score.q_predicted,
        "q_actual": score.q_actual,
        "train_return": float(np.mean(returns or math.nan)),
        "episodes": score.episodes,
        "standard_error": score.standard_error,
    }
    columns |= {f"info/{key}": mean for key, mean in score.info.items()}
    return columns | {f"train_info/{key}": mean for key, mean in average_infos(infos).items()}


def attach_result(error: BaseException, result: TrainResult) -> None:
    error.result = result  # type: ignore[attr-defined]
    error.add_note(RESULT_NOTE)
