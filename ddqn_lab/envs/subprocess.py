"""The backend whose instances step in a subprocess each, for `--vectorization-mode async`."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper

from ddqn_lab.envs.base import BatchRecords
from ddqn_lab.envs.factory import EnvFactory, find_spec
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.sync import SyncBatch
from ddqn_lab.errors import InputError, WorkerError
from ddqn_lab.runtime import TERMINATION_SIGNALS, derive_seed, seed_global_generators

CLOSE_TIMEOUT_SECONDS = 2  # after an interrupted call, since the environment may hang


class Worker:
    """Owns one instance in a subprocess, and runs the parent's calls on it."""

    def __init__(self, make_factory: Callable[[], EnvFactory], spec: EnvSpec | None) -> None:
        self.make_factory = make_factory
        self.spec = spec

    def run(self, pipe: Connection) -> None:
        # The parent decides when a run ends. A subprocess would inherit SIG_IGN, but not a handler.
        for number in TERMINATION_SIGNALS:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=exit_with_parent, daemon=True).start()
        with self.make_factory() as self.factory, suppress(EOFError, ConnectionError):
            while request := pipe.recv():
                pipe.send_bytes(self.create_reply(*request))

    def create_reply(self, method: str, arguments: tuple[Any, ...]) -> bytes:
        """An exception is sent as text, because its class may not be picklable."""
        try:
            return pickle.dumps(self.call(method, *arguments))
        except InputError as error:
            return pickle.dumps(InputError(str(error)))
        except Exception:
            return pickle.dumps(WorkerError(f"a worker failed:\n{traceback.format_exc()}"))

    def call(self, method: str, *arguments: Any) -> Any:
        if method in ("create", "reset") and arguments and arguments[0] is not None:
            seed_global_generators(arguments[0])  # forked workers would draw the same numbers
        if method != "create":
            return getattr(self.instance, method)(*arguments)
        if self.spec:  # the parent may have registered it at run time
            find_spec(self.factory.config.env)
            gym.registry[self.spec.id] = self.spec
        self.instance: EnvInstance = self.factory.create_instance()


def run_worker(get_worker: Callable[[], Worker], pipe: Connection) -> None:
    get_worker().run(pipe)


def exit_with_parent() -> None:
    """End this process after its parent has been killed, even if its main thread hangs."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    time.sleep(CLOSE_TIMEOUT_SECONDS)
    os._exit(1)


class SubprocessBatch(SyncBatch):
    is_concurrent = True

    def __init__(self, factory: EnvFactory, template: EnvInstance, count: int, stream: int) -> None:
        super().__init__([template])
        self.num_envs = count
        self.pipes: list[Connection] = []
        self.processes: list[BaseProcess] = []
        self.busy_indices: list[int] = []  # the workers whose reply is unread
        factory.callback(self.close)
        spec = template.env.unwrapped.spec
        spec = gym.registry.get(spec.id) if spec and not factory.make_env else None
        make_factory = partial(EnvFactory, factory.config, factory.make_env, factory.make_encoder)
        # Each worker would otherwise import torch, which takes seconds.
        multiprocessing.set_forkserver_preload(["ddqn_lab"])
        self.exit_hint = '; is train called under `if __name__ == "__main__":`?'
        with self.report_exits():
            for _ in range(count):
                self.start_worker(Worker(make_factory, spec))
        seeds = [derive_seed(factory.config.seed, stream, index) for index in range(count)]
        self.call("create", {index: (seed,) for index, seed in enumerate(seeds)})
        self.exit_hint = ""

    def start_worker(self, worker: Worker) -> None:
        pipe, worker_pipe = multiprocessing.Pipe()
        arguments = CloudpickleWrapper(lambda: worker), worker_pipe  # type: ignore[type-var]
        process = multiprocessing.Process(target=run_worker, args=arguments)
        try:
            with worker_pipe:  # or this process would keep a dead worker's pipe open
                process.start()
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(f"with async workers, make_env must be picklable: {error}") from error
        self.pipes.append(pipe)
        self.processes.append(process)

    @contextmanager
    def report_exits(self) -> Iterator[None]:
        try:
            yield
        except EOFError, ConnectionError:
            self.close()
            codes = {index: process.exitcode for index, process in enumerate(self.processes)}
            message = f"a worker died; exit codes by index: {codes}{self.exit_hint}"
            raise WorkerError(message) from None

    def start_calls(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> None:
        self.busy_indices = list(arguments)
        with self.report_exits():
            for index, item in arguments.items():
                self.pipes[index].send((method, item))

    def wait_for_results(self) -> list[Any]:
        with self.report_exits():
            results = [self.pipes[index].recv() for index in self.busy_indices]
        self.busy_indices = []
        for result in results:
            if isinstance(result, InputError | WorkerError):
                raise result
        return results

    def get_records(self) -> BatchRecords:
        """Return no records if the workers cannot answer, so that a checkpoint is still written."""
        if not self.busy_indices:
            with suppress(WorkerError):
                return super().get_records()
        return [None] * self.num_envs

    def close(self) -> None:
        """Let each worker close its environment. Kill those that hang in a call."""
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        try:
            for pipe in self.pipes:
                with suppress(OSError):  # the worker is dead, or the pipe is closed
                    pipe.send(None)
                pipe.close()
            for process in self.processes:
                process.join(deadline - time.monotonic() if self.busy_indices else None)
        finally:
            for process in self.processes:
                process.kill()
                process.join()
