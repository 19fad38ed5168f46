import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_fault_injector, make_test_config
from torch import nn

import ddqn_lab as lab
from ddqn_lab import runtime
from ddqn_lab.runtime import SignalHandler, configure_torch
from test_ddqn import get_weights


def get_torch_state():
    generator_state = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
    return generator_state, torch.get_num_threads(), torch.backends.cudnn.deterministic


def test_configure_torch_sets_the_thread_count():
    with configure_torch(make_test_config(threads=2)):
        assert torch.get_num_threads() == 2


def test_configure_torch_rejects_an_unusable_device():
    with pytest.raises(lab.InputError, match="cannot use device=cuda:99"):
        lab.train(make_test_config(device="cuda:99"))


def test_train_restores_torch_state():
    expected = get_torch_state()
    lab.train(make_test_config(threads=2))
    assert get_torch_state() == expected


def test_overlapping_calls_restore_torch_state():
    """The first to start also ends first, so the second starts from the first one's state."""
    expected = get_torch_state()
    second_started = threading.Event()
    first_ended = threading.Event()

    def run_second():
        with configure_torch(make_test_config(seed=2)):
            second_started.set()
            first_ended.wait()

    with ThreadPoolExecutor() as pool:
        with configure_torch(make_test_config(seed=1)):
            pool.submit(run_second)
            second_started.wait()
        first_ended.set()
    assert get_torch_state() == expected


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_runs_in_threads_equal_runs_alone(dropout):
    def make_network(shape, action_count):
        time.sleep(0.01)  # lets the other threads run
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, action_count))

    def train_weights(seed):
        result = lab.train(make_test_config(seed=seed, steps=100), None, make_network)
        return get_weights(result.network).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train_weights, range(4))) == list(map(train_weights, range(4)))


def test_train_leaves_a_signal_that_the_caller_handles():
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    make_collector = make_fault_injector(1, lambda: signal.raise_signal(signal.SIGTERM))
    lab.train(make_test_config(), out="run", make_collector=make_collector)
    assert received == [signal.SIGTERM]


def test_train_reports_ctrl_c_as_the_cause_of_a_lost_connection():
    def press_ctrl_c():
        signal.raise_signal(signal.SIGINT)
        raise BrokenPipeError

    with pytest.raises(KeyboardInterrupt):
        lab.train(
            make_test_config(), out="run", make_collector=make_fault_injector(5, press_ctrl_c)
        )


def test_train_restores_signal_handlers():
    lab.train(make_test_config(), out="run")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_signal_handler_defers_only_the_first_signal():
    with SignalHandler(defer=True) as handler:
        handler.install()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.skipif(os.name != "posix", reason="needs sysconf")
@pytest.mark.parametrize("directory", [".", "job", "job/step"])
@pytest.mark.parametrize("cgroup_limit, expected", [("max\n", 10**6), ("5000\n", 5000)])
def test_get_memory_limit_respects_each_enclosing_cgroup(
    monkeypatch, directory, cgroup_limit, expected
):
    Path("job/step").mkdir(parents=True)
    Path(directory, "memory.max").write_text(cgroup_limit, "utf-8")
    Path("cgroup").write_text("0::/job/step\n", "utf-8")
    monkeypatch.setattr(runtime, "PROCESS_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(runtime, "CGROUP_LIMIT_FILES", {Path(): "memory.max"})
    monkeypatch.setattr(os, "sysconf", lambda name: 1000)
    assert runtime.get_memory_limit("cpu") == expected
