"""Process-wide state: global generators, torch's threads, signal handlers, and available memory."""

import os
import random
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddqn_lab.config import Config
from ddqn_lab.errors import InputError, Terminated

TORCH_LOCK = threading.RLock()
TERMINATION_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_LIMIT_FILES = {  # by root, for versions 2 and 1
    Path("/sys/fs/cgroup"): "memory.max",
    Path("/sys/fs/cgroup/memory"): "memory.limit_in_bytes",
}
TRAINING_STREAM, ROW_STREAM, FINAL_STREAM, SELECTION_STREAM, CONFIRMATION_STREAM = range(5)


def derive_seed(*keys: int) -> int:
    """Return a seed below 2³¹ that is independent of the seed of any other `keys`."""
    return int(np.random.SeedSequence([*keys, len(keys)]).generate_state(1)[0] // 2)


def get_generators(device: str) -> dict[str, torch.Generator]:
    """Return the default generators that code on `device` draws from, by device type."""
    generators = {"cpu": torch.default_generator}
    tensor = torch.zeros(1, device=device)  # initializes CUDA, and resolves the device's index
    if tensor.is_cuda:
        generators["cuda"] = torch.cuda.default_generators[tensor.get_device()]
    return generators


class RngScope:
    """Private states for torch's generators, so that runs in other threads cannot disturb a run."""

    def __init__(self, seed: int, device: str) -> None:
        self.generators = get_generators(device)
        self.states = {
            name: torch.Generator(generator.device).manual_seed(seed % 2**64).get_state()
            for name, generator in self.generators.items()
        }

    def swap_states(self) -> None:
        """Exchange states with torch's generators. A second call exchanges them back."""
        for name, generator in self.generators.items():
            previous_state = generator.get_state()
            generator.set_state(self.states[name])
            self.states[name] = previous_state

    @contextmanager
    def activate(self) -> Iterator[None]:
        with TORCH_LOCK:
            self.swap_states()
            try:
                yield
            finally:
                self.swap_states()

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self.states)

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.states |= {name: value.clone() for name, value in state.items()}


def get_global_rng_states(device: str) -> dict[str, Any]:
    """Return the states of torch's generators by device type, and NumPy's and Python's."""
    with TORCH_LOCK:
        states = {name: item.get_state() for name, item in get_generators(device).items()}
    return states | {"numpy": np.random.get_state(), "python": random.getstate()}


def set_global_rng_states(states: dict[str, Any], device: str) -> None:
    with TORCH_LOCK:
        for name, generator in get_generators(device).items():
            if name in states:  # a run may resume on another device
                generator.set_state(states[name].clone())
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])


def seed_global_generators(seed: int, device: str = "cpu") -> None:
    with TORCH_LOCK:
        for generator in get_generators(device).values():
            generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def preserve_global_generators(device: str = "cpu") -> Iterator[None]:
    states = get_global_rng_states(device)
    try:
        yield
    finally:
        set_global_rng_states(states, device)


class SavedTorchState:
    """The caller's torch state. Calls may overlap in threads, so the last to exit restores it."""

    def __init__(self) -> None:
        self.call_count = 0
        self.restorers = ExitStack()

    def acquire(self, device: str) -> None:
        self.call_count += 1
        # Callbacks run last to first, so the earliest saved values prevail.
        self.restorers.callback(set_global_rng_states, get_global_rng_states(device), device)
        deterministic = torch.backends.cudnn.deterministic
        self.restorers.callback(setattr, torch.backends.cudnn, "deterministic", deterministic)
        self.restorers.callback(torch.set_num_threads, torch.get_num_threads())

    def release(self) -> None:
        self.call_count -= 1
        if self.call_count == 0:
            self.restorers.close()


SAVED_TORCH_STATE = SavedTorchState()


@contextmanager
def configure_torch(config: Config) -> Iterator[None]:
    """Validate the device, and set the thread count and the seed until exit."""
    try:
        torch.zeros(1, device=config.device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the device
        raise InputError(f"torch cannot use device={config.device}\n{error}") from error
    with TORCH_LOCK:
        SAVED_TORCH_STATE.acquire(config.device)
        thread_count = torch.get_num_threads()
        torch.set_num_threads(config.threads)
        torch.backends.cudnn.deterministic = True  # or convolutions sum in an arbitrary order
        seed_global_generators(derive_seed(config.seed), config.device)  # for users' code
    try:
        yield
    finally:
        with TORCH_LOCK:
            torch.set_num_threads(thread_count)
            SAVED_TORCH_STATE.release()


class SignalHandler(ExitStack):
    """Turns SIGINT, SIGTERM and SIGHUP into exceptions, unless the caller handles or ignores them.

    With `defer`, the first signal waits for `raise_pending`, where the state is consistent enough
    for a checkpoint. A second signal raises at once, in case the environment hangs.
    """

    def __init__(self, defer: bool = False) -> None:
        super().__init__()
        self.defer = defer
        self.pending_error: BaseException | None = None

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in TERMINATION_SIGNALS:
            handler = signal.getsignal(number)
            if handler in (signal.SIG_DFL, signal.default_int_handler):
                self.callback(signal.signal, number, handler)
                signal.signal(number, self.handle_signal)

    def handle_signal(self, number: int, _: Any) -> None:
        error = KeyboardInterrupt() if number == signal.SIGINT else Terminated(128 + number)
        if not self.defer:
            self.pending_error = None
            raise error
        self.defer = False
        self.pending_error = error

    @contextmanager
    def raise_pending_on_disconnect(self) -> Iterator[None]:
        """A terminal's Ctrl-C also ends an environment's own processes. Report it as the cause."""
        try:
            yield
        except (EOFError, ConnectionError) as error:
            if self.pending_error:
                raise self.pending_error from error
            raise

    def raise_pending(self) -> None:
        if error := self.pending_error:
            self.pending_error = None
            raise error


def get_memory_limit(device: str) -> float:
    """Return the bytes of memory on `device`, within any container's limit. Infinite if unknown."""
    if torch.device(device).type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    limits = [float("inf")]
    if os.name == "posix":
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in iterate_cgroup_limit_paths():
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(path.read_text("utf-8")))
    return min(limits)


def iterate_cgroup_limit_paths() -> Iterator[Path]:
    """A limit may be on the process's own cgroup, or on any ancestor, as under Slurm."""
    lines = PROCESS_CGROUPS.read_text("utf-8").splitlines() if PROCESS_CGROUPS.exists() else []
    for line in lines:  # such as 0::/job/step
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for root, name in CGROUP_LIMIT_FILES.items():
            yield from (root / directory / name for directory in (group, *group.parents))
