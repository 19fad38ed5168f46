import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, cycle, islice, repeat
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    ActionRewardEnv,
    InstanceRecorder,
    assert_same_weights,
    make_fault_injector,
    make_scripted_loop,
    make_test_config,
    read_summary,
)
from pytest import approx

import ddqn_lab as lab
from test_ddqn import SEED, SequentialDatasetEnv, StepCounterEnv, get_weights, make_constant_network


def get_column(result, name):
    return [row[name] for row in result.metrics]


# Rows


@pytest.mark.parametrize("steps, last_steps", [(84, []), (86, [86])])
def test_trainer_evaluates_after_each_period_and_at_the_last_step(steps, last_steps):
    result = lab.train(make_test_config(steps=steps, num_envs=3, eval_every=7), StepCounterEnv)
    iteration_ends = [3 * math.ceil(step / 3) for step in range(7, 85, 7)]
    assert get_column(result, "step") == iteration_ends + last_steps


def test_trainer_row_has_the_expected_value_in_each_column():
    class ConstantLossAgent(lab.Agent):
        def losses(self, q, y):
            return 0 * q + 0.25

    def make_collector(config, envs, rng):
        envs.instances[0].env.get_reward = partial(next, iter([1, 2, 6, 8]))
        return lab.Collector(config, envs, rng)

    config = make_test_config(steps=4, row_episodes=2, gamma=0.5, epsilon_steps=8, epsilon_end=0)
    hooks = dict(make_agent=ConstantLossAgent, make_collector=make_collector)
    make_env = partial(StepCounterEnv, 2)
    (row,) = lab.train(config, make_env, lambda *_: make_constant_network(3, 7), **hooks).metrics
    expected = dict(step=4, epsilon=9 / 99, loss=0.25, q_predicted=7, q_actual=1.5)
    expected |= {"return": 2, "train_return": (3 + 14) / 2, "seconds": row["seconds"]}
    assert row == approx(expected | dict(episodes=2, standard_error=0))


def test_trainer_train_return_is_nan_without_a_finished_episode():
    result = lab.train(make_test_config(steps=6, eval_every=5), StepCounterEnv)
    assert get_column(result, "train_return") == approx([5, math.nan], nan_ok=True)


def test_trainer_seconds_increase():
    result = lab.train(make_test_config(eval_every=30), StepCounterEnv)
    first, second = get_column(result, "seconds")
    assert 0 < first < second < result.seconds < 60


def test_trainer_evaluates_the_online_network():
    config = make_test_config(sync_every=1000)
    result = lab.train(config, StepCounterEnv, lambda *_: make_constant_network(0, 0))
    assert result.metrics[-1]["q_predicted"] > 0


def test_trainer_evaluates_where_a_custom_loop_ends():
    def loop(*arguments):
        yield from islice(lab.learn(*arguments), 7)

    assert get_column(lab.train(make_test_config(), StepCounterEnv, loop=loop), "step") == [7]


# Reproducibility


def get_last_loss(**settings):
    return lab.train(make_test_config(steps=100, **settings)).metrics[-1]["loss"]


def test_trainer_learns_the_same_at_any_evaluation_interval():
    assert get_last_loss() == get_last_loss(eval_every=7)


def test_trainer_seed_determines_weights_and_score():
    first, second = (lab.train(make_test_config(eval_every=20)) for _ in range(2))
    assert first.score == second.score
    assert_same_weights(first.network, second.network)


def test_trainer_seed_changes_the_initial_weights():
    first, second = (lab.train(make_test_config(steps=1, seed=SEED + i)) for i in range(2))
    assert not torch.equal(get_weights(first.network), get_weights(second.network))


def test_trainer_seeds_training_evaluation_and_the_final_score_differently():
    instances = InstanceRecorder(StepCounterEnv)
    lab.train(make_test_config(steps=1, num_envs=2), instances)
    assert len({env.np_random_seed for env in instances}) == len(instances)


# Which weights a run keeps


def train_scripted(make_env, greedy_actions, **settings):
    config = make_test_config(steps=1000 * len(greedy_actions), **settings)
    loop = make_scripted_loop(greedy_actions)
    return lab.train(config, make_env, lambda *_: make_constant_network(0, 0, 0), "run", loop=loop)


@pytest.mark.parametrize(
    "rewards, expected", [([0, 1e-6, 0], 1), ([1e-6, 0, 0], 0), ([0, 0, 0], 2)]
)
def test_trainer_returns_the_candidate_that_is_best_on_new_episodes(rewards, expected):
    result = train_scripted(partial(ActionRewardEnv, rewards, noise_std=1), [0, 1, 2])
    assert result.network.bias.argmax() == expected


def test_trainer_saves_and_scores_the_network_that_it_selects():
    make_env = partial(ActionRewardEnv, [5, 0, 1], noise_std=1)
    result = train_scripted(make_env, [0, 1, 2])
    network, config = lab.load("run", make_env, lambda *_: make_constant_network(0, 0, 0))
    assert lab.evaluate(network, config, make_env) == result.score


def test_trainer_stops_when_solved():
    config = make_test_config(goal=5, steps=999, eval_every=20, eval_episodes=30)
    result = lab.train(config, StepCounterEnv)
    assert result == result._replace(solved=True, steps=20)


@pytest.mark.parametrize("goal, expected_solved", [(0.69, True), (0.71, False)])
def test_trainer_solves_on_the_final_score_alone_with_a_margin(goal, expected_solved):
    config = make_test_config(goal=goal, eval_episodes=100)
    assert lab.train(config, partial(SequentialDatasetEnv, [0, 2])).solved == expected_solved


def test_trainer_is_not_solved_by_the_first_episodes_of_a_dataset():
    make_env = partial(SequentialDatasetEnv, [10] * 40 + [0] * 160)
    assert not lab.train(make_test_config(goal=5, eval_episodes=100), make_env).solved


# Stopping


def test_trainer_stops_from_another_thread():
    stop = threading.Event()
    hooks = dict(out="run", stop=stop, make_collector=make_fault_injector(9, stop.set))
    with ThreadPoolExecutor() as pool:
        pool.submit(lab.train, make_test_config(), StepCounterEnv, **hooks).result()
    assert read_summary().items() >= dict(ended="stopped", steps=9, return_mean=5).items()


def test_trainer_runs_only_the_final_score_after_stop():
    instances = InstanceRecorder(StepCounterEnv)
    stop = threading.Event()

    def stop_and_clear_actions():
        stop.set()
        for env in instances:
            env.actions.clear()

    config = make_test_config(eval_every=10, eval_episodes=4)
    lab.train(
        config, instances, stop=stop, make_collector=make_fault_injector(30, stop_and_clear_actions)
    )
    assert sum(len(env.actions) for env in instances) == 4 * 5


class RowRecorder(lab.Callback):
    def __init__(self, return_values=()):
        self.rows = []
        self.return_values = chain(return_values, repeat(None))

    def on_evaluation(self, metrics):
        self.rows.append(metrics)
        return next(self.return_values)


def test_callback_gets_each_row():
    callback = RowRecorder()
    result = lab.train(make_test_config(eval_every=20), StepCounterEnv, callbacks=[callback])
    assert callback.rows == result.metrics


def test_callback_stops_the_run_by_returning_false():
    callback = RowRecorder(return_values=[None, True, False])
    result = lab.train(make_test_config(eval_every=10), StepCounterEnv, callbacks=[callback])
    assert result.steps == 30


# Errors

FAULTS = [
    (Mock(side_effect=KeyboardInterrupt), KeyboardInterrupt),
    (Mock(side_effect=BrokenPipeError), BrokenPipeError),
    (Mock(side_effect=ZeroDivisionError), ZeroDivisionError),
]


def train_until_fault(step, inject_fault, error_type):
    config = make_test_config(eval_every=40)
    make_collector = make_fault_injector(step, inject_fault)
    with pytest.raises(error_type, match=r"\.result") as error:
        lab.train(config, StepCounterEnv, out="run", make_collector=make_collector)
    return error.value


@pytest.mark.parametrize("inject_fault, error_type", FAULTS)
@pytest.mark.parametrize("step, expected_steps", [(10, 9), (50, 40)])
def test_trainer_saves_the_best_or_else_the_current_network_after_an_error(
    step, expected_steps, inject_fault, error_type
):
    error = train_until_fault(step, inject_fault, error_type)
    expected = lab.train(make_test_config(steps=expected_steps), StepCounterEnv).network
    assert_same_weights(error.result.network, expected)
    assert_same_weights(lab.load("run", StepCounterEnv)[0], expected)


@pytest.mark.parametrize(
    "inject_fault, error_type, expected",
    [
        (Mock(side_effect=KeyError("x")), KeyError, "KeyError('x')"),
        (partial(signal.raise_signal, signal.SIGINT), KeyboardInterrupt, "KeyboardInterrupt()"),
        (partial(signal.raise_signal, signal.SIGTERM), lab.Terminated, "Terminated(143)"),
    ],
)
def test_trainer_records_the_error_that_ended_the_run(inject_fault, error_type, expected):
    train_until_fault(10, inject_fault, error_type)
    assert read_summary()["ended"] == expected


def test_trainer_names_the_step_of_a_divergence():
    def make_collector(config, envs, rng):
        envs.instances[0].env.get_reward = partial(next, chain(repeat(1, 29), cycle([math.nan])))
        return lab.Collector(config, envs, rng)

    with pytest.raises(FloatingPointError, match="diverged at step 30:"):
        lab.train(make_test_config(buffer_size=4), StepCounterEnv, make_collector=make_collector)
