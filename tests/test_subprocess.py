"""--vectorization-mode async."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    EpisodeCounterEnv,
    assert_same_weights,
    make_fault_injector,
    make_test_config,
    read_rows,
    read_summary,
)

import ddqn_lab as lab
from ddqn_lab.envs import instance
from ddqn_lab.envs.factory import EnvFactory
from ddqn_lab.envs.subprocess import SubprocessBatch
from test_ddqn import SequentialDatasetEnv, StepCounterEnv

pytestmark = pytest.mark.slow
make_async_config = partial(make_test_config, num_envs=3, vectorization_mode="async")


class FaultyEnv(gym.Wrapper):
    """CartPole, which calls `inject_fault` at its 10th step in a subprocess."""

    def __init__(self, inject_fault):
        super().__init__(gym.make("CartPole-v1"))
        self.inject_fault = inject_fault
        self.step_count = 0

    def step(self, action):
        self.step_count += 1
        if multiprocessing.parent_process() and self.step_count == 10:
            self.inject_fault()
        return super().step(action)


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_unpicklable_error():
    raise UnpicklableError("left", "right")


def create_pool(factory, count):
    template = factory.create_instance()
    template.read_spaces()
    return SubprocessBatch(factory, template, count, stream=0)


def test_seed_repeats_a_run():
    config = make_async_config(steps=150)
    assert_same_weights(lab.train(config).network, lab.train(config).network)


def test_instances_step_concurrently():
    with multiprocessing.Manager() as manager:
        barrier = manager.Barrier(3, timeout=30)  # sequential steps would break it
        result = lab.train(make_async_config(), partial(FaultyEnv, barrier.wait))
    assert result.steps == 60


def draw_global_numbers(seed):
    """Return what each of two workers draws in its constructor, and after a seeded reset."""

    def make_env():
        env = StepCounterEnv(get_reward=lambda t: np.random.random() + random.random())
        env.number = np.random.random()
        return env

    with EnvFactory(make_async_config(seed=seed), make_env) as factory:
        batch = create_pool(factory, 2)
        batch.reset([10 * seed, 10 * seed + 1])
        batch.send(np.zeros(2, int))
        return [*batch.receive().rewards, *(batch.get_attribute(i, "number") for i in range(2))]


def test_seed_and_index_determine_a_workers_global_generators():
    numbers = draw_global_numbers(seed=1)
    assert draw_global_numbers(seed=1) == numbers
    assert len({*numbers, *draw_global_numbers(seed=2)}) == 8


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_evaluation_does_not_repeat_the_global_draws_of_training(mode):
    def make_env():
        return StepCounterEnv(1, get_reward=lambda t: np.random.random())

    def make_agent(*arguments):
        agents.append(lab.Agent(*arguments))
        return agents[0]

    agents = []
    config = make_async_config(vectorization_mode=mode, eval_envs=3, eval_episodes=9, eval_every=9)
    score = lab.train(config, make_env, make_agent=make_agent).score
    rewards = agents[0].buffer.sample(60).rewards.tolist()
    assert len({*rewards, *np.float32(score.returns).tolist()}) == 60 + 9


def test_failed_final_scores_leave_no_workers():
    class ProcessCounter(lab.Callback):
        def on_evaluation(self, metrics):
            counts.append(len(multiprocessing.active_children()))

    counts = []
    config = make_async_config(steps=180, eval_every=60, goal=1, eval_envs=2, eval_episodes=60)
    make_env = partial(SequentialDatasetEnv, [1] * 15 + [0] * 99)
    lab.train(config, make_env, callbacks=[ProcessCounter()])
    assert counts == [5] * 3


def test_workers_report_an_episode_that_is_cut(monkeypatch):
    def make_env():  # this also runs in each worker
        instance.DEFAULT_MAX_EPISODE_STEPS = 50
        return StepCounterEnv(99)

    monkeypatch.setattr(instance, "DEFAULT_MAX_EPISODE_STEPS", 50)
    score = lab.evaluate(lambda _: 0, make_async_config(eval_envs=2), make_env)
    assert (score.cut, score.return_mean) == (2, 50)


def test_workers_make_an_id_that_only_the_parent_registered(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Local-v0", lambda: StepCounterEnv(4))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert lab.train(make_async_config(env=spec.id)).metrics[-1]["train_return"] == 4


def test_load_evaluates_without_workers_by_default():
    lab.train(make_async_config(), out="run")
    assert lab.load("run")[1].vectorization_mode == "sync"


def test_workers_close_their_environments(tmp_path):
    class ClosingEnv(StepCounterEnv):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    lab.train(make_async_config(), ClosingEnv)
    assert len(list(tmp_path.glob("[0-9]*"))) == 4  # and the parent


FAULTS = {
    "error": (raise_unpicklable_error, "UnpicklableError: left and right"),
    "death": (partial(os._exit, 7), "a worker died; exit codes by index: {0: 7"),
}


@pytest.fixture(params=FAULTS)
def failed_run(request):
    inject_fault, message = FAULTS[request.param]
    with pytest.raises(lab.WorkerError, match=message):
        lab.train(make_async_config(), partial(FaultyEnv, inject_fault), out="run")


def test_worker_failure_leaves_no_process(failed_run):
    assert not multiprocessing.active_children()


def test_worker_failure_leaves_a_checkpoint_of_the_last_complete_step(failed_run):
    stop = threading.Event()
    stop.set()
    make_env = partial(FaultyEnv, None)
    assert lab.train(make_async_config(), make_env, out="run", stop=stop, resume=True).steps == 27


def test_worker_death_between_iterations_leaves_a_checkpoint():
    def kill_worker():
        multiprocessing.active_children()[0].kill()
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        lab.train(
            make_async_config(), out="run", make_collector=make_fault_injector(9, kill_worker)
        )
    assert torch.load("run/checkpoint.pt")["trainer"]["collector"]["steps"] == 9


def test_second_interrupt_ends_a_worker_that_hangs():
    parent_pid = os.getpid()

    def hang():
        for _ in range(2):
            os.kill(parent_pid, signal.SIGINT)
            time.sleep(0.5)
        time.sleep(1000)

    with pytest.raises(KeyboardInterrupt):
        lab.train(make_async_config(num_envs=1), partial(FaultyEnv, hang), out="run")
    assert not multiprocessing.active_children()


def test_worker_reports_an_invalid_observation_as_an_input_error():
    class WrongShapeEnv(EpisodeCounterEnv):
        def observe(self):
            return np.zeros(2 if multiprocessing.parent_process() else 3, np.float32)

    with pytest.raises(lab.InputError, match=r"got shape \(2,\)"):
        lab.train(make_async_config(), partial(WrongShapeEnv, 0, [(3, True)]))


def test_train_rejects_an_unpicklable_factory():
    lock = threading.Lock()
    with pytest.raises(lab.InputError, match="make_env must be picklable"):
        lab.train(make_async_config(), lambda: lock and StepCounterEnv())


def start_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(lab.__file__).parents[1])}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)


def test_script_without_a_main_guard_gets_the_remedy():
    Path("script.py").write_text(
        "import ddqn_lab as lab\nlab.train(lab.Config(vectorization_mode='async'))", "utf-8"
    )
    _, errors = start_python("script.py").communicate(timeout=120)
    assert '__name__ == "__main__"' in errors.splitlines()[-1]


HANGING_PROGRAM = """
import multiprocessing, time, gymnasium, ddqn_lab
def hang(reward):
    if multiprocessing.parent_process():
        print("hanging", flush=True)
        time.sleep(1000)
    return reward
make_env = lambda: gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), hang)
if __name__ == "__main__":
    ddqn_lab.train(ddqn_lab.Config(vectorization_mode="async", num_envs=2), make_env)
"""


def test_workers_that_hang_exit_after_their_parent_is_killed():
    Path("script.py").write_text(HANGING_PROGRAM, "utf-8")
    process = start_python("script.py")
    assert "hanging" in process.stdout.readline()
    process.kill()
    process.communicate(timeout=60)  # the pipes stay open for as long as any worker runs


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_command_resumes_exactly_after_a_signal(run_cli, name):
    flags = "--vectorization-mode async --num-envs 2 --eval-envs 2 --eval-episodes 2"
    flags += " --hidden 8 --max-episode-steps 15"
    flags += " --goal inf --eval-every 100 --warmup 0 --batch-size 4 --steps 600"
    process = start_python("-m", "ddqn_lab", *flags.split(), "--out", "run")
    next(line for line in process.stdout if "100/" in line)
    send_signal = os.kill if name == "SIGKILL" else os.killpg  # as a terminal does, to all
    send_signal(process.pid, signal.Signals[name])
    process.communicate(timeout=60)  # the pipes stay open for as long as any worker runs
    assert read_summary()["steps"] < 600
    run_cli("--resume run")
    run_cli(f"{flags} --out expected")
    actual, expected = ([row["loss"] for row in read_rows(path)] for path in ("run", "expected"))
    assert actual == expected
