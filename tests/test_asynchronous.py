"""examples/asynchronous.py: the workers learn together, and none outlives its run."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import asynchronous
import pytest
import torch
from helpers import read_rows, read_summary

import ddqn_lab as lab
from test_ddqn import SEED, ChainEnv

pytestmark = pytest.mark.slow
ENVS_SOURCE = """
import multiprocessing, gymnasium
from test_ddqn import ChainEnv

class WorkerErrorEnv(ChainEnv):
    def step(self, action):
        if multiprocessing.parent_process():
            raise KeyError("an error in the worker")
        return super().step(action)

gymnasium.register("Chain-v0", ChainEnv)
gymnasium.register("WorkerError-v0", WorkerErrorEnv)
"""


def start_example(flags):
    """Workers inherit the pipe, so its end of file shows that all of them have exited."""
    Path("envs.py").write_text(ENVS_SOURCE, "utf-8")
    command = [sys.executable, asynchronous.__file__, "--out", "run", "--seed", str(SEED)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(command + flags.split(), start_new_session=True, **pipes)


def test_workers_converge_to_value_iteration_and_report_their_progress():
    flags = "--env envs:Chain-v0 --steps 4001 --eval-every 1e6 --gamma 0.8 --epsilon-end 1"
    start_example(f"{flags} --hidden 32").communicate(timeout=120)
    network, _ = lab.load("run", ChainEnv)
    expected = ChainEnv.run_value_iteration(gamma=0.8)
    assert network(torch.eye(3)).detach().numpy() == pytest.approx(expected, abs=0.04)
    assert read_summary()["steps"] == 4001
    (warning,) = read_summary()["warnings"]  # and none of a missing update, episode or reward
    assert "action index 1 in every state" in warning  # which is optimal here
    random_policy_return = 0.6  # the mean of 0.4, 0.6 and 0.8, from the three initial states
    assert float(read_rows()[-1]["train_return"]) == pytest.approx(random_policy_return, abs=0.06)


def test_worker_error_fails_the_run():
    process = start_example("--env envs:WorkerError-v0 --workers 1")
    assert "an error in the worker" in process.communicate(timeout=120)[0]
    assert process.returncode == 1


def test_worker_divergence_is_reported_without_a_traceback():
    output, _ = start_example("--lr 1e9 --workers 1").communicate(timeout=120)
    assert "error: diverged at step" in output
    assert "Traceback" not in output


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("is_ctrl_c, expected_code", [(True, 130), (False, -9)])
def test_ctrl_c_or_a_killed_parent_leaves_no_process(is_ctrl_c, expected_code):
    process = start_example("--goal inf --steps 1e9 --eval-every 100 --eval-episodes 1 --workers 1")
    next(line for line in process.stdout if "/1000000000" in line)
    time.sleep(0.1)
    if is_ctrl_c:
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.kill()
    assert "Traceback" not in process.communicate(timeout=60)[0]
    assert process.returncode == expected_code


@pytest.mark.parametrize(
    "worker_count, settings, message",
    [
        (0, {}, "workers must"),
        (2, dict(twin=True), "twin=True"),
        (2, dict(vectorization_mode="vector_entry_point"), "drop vectorization_mode"),
        (10**6, dict(steps=10**12), "memory"),
    ],
)
def test_learn_rejects_unsupported_settings_before_writing(worker_count, settings, message):
    config = lab.Config(**settings)
    with pytest.raises(lab.InputError, match=message):
        lab.train(config, out="run", loop=partial(asynchronous.learn, worker_count))
    assert not Path("run").exists()


def test_learn_rejects_a_resume():
    config = lab.Config(steps=2, eval_episodes=1)
    lab.train(config, out="run")
    with pytest.raises(lab.InputError, match="cannot resume"):
        lab.train(config, out="run", loop=partial(asynchronous.learn, 2), resume=True)
