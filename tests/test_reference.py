"""ddqn.py as a program: its files, its flags, the documented edits, and its parity with the lab."""

import ast
import importlib.util
import io
import math
import os
import re
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Sequence
from pytest import approx
from torch.testing import assert_close

import ddqn
import ddqn_lab as lab
from ddqn import Config
from test_ddqn import (
    SEED,
    ChainEnv,
    StepCounterEnv,
    get_weights,
    make_constant_network,
    make_rng,
    make_scripted_reward_factory,
    read_buffer,
    read_metrics,
    register_env,
    run_collector,
    run_training,
    script_evaluations,
)

ROOT = Path(ddqn.__file__).parent
SOURCE = Path(ddqn.__file__).read_text("utf-8")
POSTPONED = "from __future__ import annotations\n"
MAX_FILE_LINES = 550
MAX_FUNCTION_LINES = 30


def test_source_is_within_line_limit():
    assert len(SOURCE.splitlines()) <= MAX_FILE_LINES


def test_source_functions_are_within_line_limit():
    functions = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.FunctionDef)]
    assert max(node.end_lineno - node.lineno + 1 for node in functions) <= MAX_FUNCTION_LINES


def test_source_trains_when_pasted_into_a_notebook(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    namespace = {"__name__": "__main__"}
    exec(SOURCE, namespace)
    network = namespace["train"](namespace["Config"](steps=1), "runs/a")
    assert_close(torch.load("runs/a/model.pt")["weights"], network.state_dict())


# Settings


def test_config_converts_numpy_values_so_that_the_model_loads():
    numpy_settings = dict(seed=np.arange(4)[3], lr=np.logspace(-3, -2)[0], hidden=np.array([4, 2]))
    run_training(StepCounterEnv, double=np.True_, **numpy_settings)
    expected = dict(seed=3, lr=0.001, hidden=(4, 2), double=True)
    assert expected.items() <= torch.load("run/model.pt")["config"].items()


@pytest.mark.parametrize(
    "settings",
    [
        dict(seed=0, epsilon_steps=0, warmup=0, huber_delta=0, polyak=0),
        dict(epsilon_start=0, epsilon_end=0, gamma=0),
        dict(epsilon_start=1, epsilon_end=1, gamma=1),
        dict(seed=2**64 - 1, lr=2, max_grad_norm=0.5, hidden=()),
        dict(buffer_size=320, batch_size=320, num_envs=32, collect_steps=10),
    ],
)
def test_config_accepts_boundary_values(settings):
    assert settings.items() <= asdict(Config(**settings)).items()


# Environments


def make_env_with_space(observation_space):
    return type("SpaceEnv", (StepCounterEnv,), dict(observation_space=observation_space))()


@pytest.mark.parametrize(
    "space", [Box(0, np.float32([255, 1])), Box(0, 9, (2,), np.uint8), Discrete(2)]
)
def test_make_env_accepts_vectors_that_are_not_images(space):
    env = ddqn.make_env(register_env(partial(make_env_with_space, space)))
    expected_shape = (2,)
    assert env.observation_space.shape == expected_shape


@pytest.mark.parametrize(
    "space, message",
    [
        (Box(0, 255, (8, 8), np.uint8), "env=Test-v0 has image observations; add a wrapper"),
        (Sequence(Discrete(2)), "env=Test-v0 must have fixed-size states, got Sequence"),
    ],
)
def test_make_env_rejects_unsupported_observations(space, message):
    with pytest.raises(ddqn.InputError, match=message):
        ddqn.make_env(register_env(partial(make_env_with_space, space)))


def test_make_env_passes_keyword_arguments():
    length = 3
    assert ddqn.make_env(register_env(StepCounterEnv), length=length).unwrapped.length == length


def draw_env_seeds():
    envs = [StepCounterEnv() for _ in range(100)]
    run_collector(envs, make_constant_network(0, 1), iterations=0)
    return [env.np_random_seed for env in envs]


def test_collector_seeds_fit_a_signed_32_bit_integer():
    assert max(draw_env_seeds()) < 2**31


def test_collector_seeds_are_distinct():
    seeds = draw_env_seeds()
    assert len(set(seeds)) == len(seeds)


@pytest.mark.parametrize("value, expected", [(0.3 - 0.2 - 0.1, True), (-1e-9, False)])
def test_reaches_threshold_tolerates_only_rounding_at_zero(value, expected):
    assert ddqn.reaches_threshold(value, threshold=0) == expected


# Reproducibility


def train_and_read(column, output_directory, **settings):
    run_training(ChainEnv, output_directory=output_directory, **settings)
    return read_metrics(column, output_directory)


def test_train_learns_the_same_at_any_evaluation_interval():
    assert train_and_read("loss", "a")[-1] == train_and_read("loss", "b", eval_every=7)[-1]


def test_train_seed_determines_evaluations():
    first = train_and_read("q_predicted", "a", eval_every=5)
    assert train_and_read("q_predicted", "b", eval_every=5) == first


def test_initialize_training_seed_changes_weights():
    first, _ = ddqn.initialize_training(Config(seed=SEED))
    second, _ = ddqn.initialize_training(Config(seed=SEED + 1))
    assert not torch.equal(get_weights(first.online), get_weights(second.online))


def test_initialize_training_seed_changes_initial_states():
    _, first = ddqn.initialize_training(Config(seed=SEED))
    _, second = ddqn.initialize_training(Config(seed=SEED + 1))
    assert not np.array_equal(first.states, second.states)


# Output


@pytest.mark.parametrize("reward_threshold", [None, 3])
def test_train_discounts_q_actual_by_gamma(reward_threshold):
    run_training(partial(StepCounterEnv, length=3), reward_threshold, gamma=0.5)
    expected = [1 + 0.5 + 0.25]
    assert read_metrics("q_actual") == expected


def test_train_saves_the_solving_network_despite_a_higher_earlier_return():
    high_variance_test = [-200, 300] * 50  # a mean of 50, but not significantly above 1
    rewards = chain(script_evaluations([9]), high_variance_test, repeat(1))
    network = run_training(make_scripted_reward_factory(rewards), 1, eval_every=10)
    expected = run_training(make_scripted_reward_factory(repeat(1)), None, "short", steps=20)
    assert torch.equal(get_weights(network), get_weights(expected))


def test_train_tests_the_best_network_not_the_last(monkeypatch):
    run_episodes = Mock(wraps=ddqn.run_episodes)
    monkeypatch.setattr(ddqn, "run_episodes", run_episodes)
    rewards = chain(script_evaluations([3, 2, 1]), repeat(0))
    network = run_training(make_scripted_reward_factory(rewards), eval_every=10)
    assert run_episodes.call_args.args[0] is network


def test_train_logs_elapsed_seconds():
    run_training(StepCounterEnv)
    (seconds,) = read_metrics("seconds")
    assert 0 < seconds < 60


def test_train_prints_the_row_that_it_writes(capsys):
    run_training(StepCounterEnv)
    cells = capsys.readouterr().out.splitlines()[0].split()
    printed = dict(zip(cells[::2], map(float, cells[1::2]), strict=True))
    columns = "step", "seconds", "loss", "return", "q_predicted", "q_actual"
    assert printed == approx({name: read_metrics(name)[0] for name in columns}, rel=1e-5)


def test_train_flushes_each_row(monkeypatch):
    pipe = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe))
    run_training(StepCounterEnv)
    assert pipe.getvalue().startswith(b"step 30")


@pytest.mark.parametrize(
    "settings, expected_warning",
    [
        (dict(warmup=31), "0 updates and no sync; raise steps, or lower warmup=31 or"),
        (dict(sync_every=28), "27 updates and no sync; .* sync_every=28"),
    ],
)
def test_train_warns_of_a_run_without_sync(capsys, settings, expected_warning):
    run_training(StepCounterEnv, **settings)
    assert re.search(expected_warning, capsys.readouterr().out)


def test_train_does_not_warn_after_one_sync(capsys):
    run_training(StepCounterEnv, sync_every=27)
    assert "warning" not in capsys.readouterr().out


def run_interrupted_training(returns):
    def generate_rewards():
        yield from script_evaluations(returns)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(make_scripted_reward_factory(generate_rewards()), steps=99, eval_every=10)


def test_train_has_saved_the_best_network_when_interrupted():
    run_interrupted_training(returns=[1, 3, 2])
    expected = run_training(make_scripted_reward_factory(repeat(1)), None, "short", steps=20)
    assert_close(torch.load("run/model.pt")["weights"], expected.state_dict())


def test_train_reuses_the_directory_of_a_run_interrupted_before_its_first_row():
    run_interrupted_training(returns=[])
    run_training(StepCounterEnv)
    expected_files = ["metrics.csv", "model.pt"]
    assert sorted(os.listdir("run")) == expected_files


def test_run_directory_rejects_the_second_of_two_concurrent_runs():
    first = ddqn.RunDirectory("run")
    second = ddqn.RunDirectory("run")
    first.log_row({"step": 1})
    with pytest.raises(FileExistsError, match="metrics.csv"):
        second.log_row({"step": 1})


def test_run_directory_writes_utf8_in_any_locale(monkeypatch):
    def open_as_on_windows(path, mode, encoding=None):
        return open(path, mode, encoding=encoding or "cp1252")

    monkeypatch.setattr(ddqn, "open", open_as_on_windows, raising=False)
    ddqn.RunDirectory("run").log_row({"ε": 1})
    assert Path("run/metrics.csv").read_text("utf-8") == "ε\n1\n"


# The command line


@pytest.fixture
def run_main(monkeypatch):
    """Return a function that runs `ddqn.main` with the given arguments, and returns its status."""

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["ddqn.py", *arguments.split()])
        try:
            ddqn.main()
        except SystemExit as error:
            return error.code
        return 0

    return run


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--gamma 1.5", r"gamma must be in \[0, 1\], got 1.5"),
        ("--polyak 1", r"polyak must be in \[0, 1\), got 1"),
        ("--lr 0", "lr must be positive and finite, got 0"),
        ("--lr inf", "lr must be positive and finite, got inf"),
        (f"--seed {2**64}", f"seed must be in .*, got {2**64}"),
        (f"--seed {10**22}", f"seed must be in .*, got {10**22}"),
        ("--warmup 2.5", "warmup must be an integer, got 2.5"),
        ("--hidden 8 0", r"hidden must be positive, got \(8, 0\)"),
        ("--hidden 8 1.5", "hidden must be an integer, got 1.5"),
        ("--buffer-size 100", "buffer_size must be at least warmup=320, got 100"),
        ("--batch-size 60000", "buffer_size must be at least batch_size=60000, got 50000"),
        ("--preset online --num-envs 2 --collect-steps 3", r"num_envs \* collect_steps=6, got 1"),
        ("--env CartPol-v1", "Did you mean: `CartPole`"),
        ("--env nowhere:Maze-v0", "No module named 'nowhere'"),
        ("--env Pendulum-v1", "env=Pendulum-v1 must have Discrete actions, got Box"),
    ],
)
def test_main_reports_invalid_input_in_one_line(run_main, capsys, arguments, message):
    run_main(f"{arguments} --steps 1")
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


def test_main_writes_nothing_for_an_unsupported_environment(run_main):
    run_main("--env Pendulum-v1")
    assert not os.listdir()


@pytest.mark.parametrize(
    "error, expected_status", [(ddqn.InputError, 1), (OSError, 1), (KeyboardInterrupt, 130)]
)
def test_main_exit_status_depends_on_error(run_main, monkeypatch, error, expected_status):
    monkeypatch.setattr(ddqn, "train", Mock(side_effect=error))
    assert run_main("") == expected_status


def test_main_reports_an_interrupt_in_one_line(run_main, monkeypatch, capsys):
    monkeypatch.setattr(ddqn, "train", Mock(side_effect=KeyboardInterrupt))
    run_main("")
    assert capsys.readouterr().err == "interrupted\n"


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("--sync-every 3 --preset polyak", dict(sync_every=3, polyak=0.99)),
        ("--double --hidden 3 4", dict(double=True, hidden=(3, 4))),
        ("--steps 1e5 --buffer-size 2e4", dict(steps=100_000, buffer_size=20_000)),
        (f"--seed {2**53 + 1}", dict(seed=2**53 + 1)),
    ],
)
def test_main_builds_config_from_preset_and_flags(run_main, monkeypatch, arguments, expected):
    monkeypatch.setattr(ddqn, "train", Mock())
    run_main(arguments)
    config, _ = ddqn.train.call_args.args
    assert repr(config) == repr(Config(**expected))


@pytest.mark.parametrize("name", ["steps", "buffer_size"])
def test_config_converts_a_whole_float_to_int(name):
    assert type(getattr(Config(**{name: 1e5}), name)) is int


def test_main_refuses_to_overwrite_a_run(run_main, capsys):
    run_main("--steps 1 --out nested/run")
    run_main("--steps 1 --out nested/run")
    assert f"output directory {Path('nested/run')} is not empty" in capsys.readouterr().err


def test_main_expands_the_home_directory(run_main, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    run_main("--steps 1 --out=~/run")
    assert Path("home/run/model.pt").exists()


def test_main_creates_a_new_directory_per_run(run_main):
    run_count = 2
    for _ in range(run_count):
        run_main("--steps 1")
    assert len(list(Path("runs").glob("*/model.pt"))) == run_count


def test_main_help_shows_doc_and_default(run_main, capsys):
    run_main("--help")
    assert "--gamma GAMMA discount factor (0.99)" in " ".join(capsys.readouterr().out.split())


def test_source_does_not_name_the_lab():
    assert "ddqn_lab" not in SOURCE


@pytest.mark.parametrize("env_id", ["Blackjack-v1", "CliffWalking-v1"])
def test_main_trains_without_a_registered_time_limit(run_main, monkeypatch, env_id):
    monkeypatch.setattr(ddqn, "TEST_EPISODES", 1)
    assert run_main(f"--env {env_id} --steps 400 --hidden 8") == 0


def test_main_uses_one_thread(run_main):
    torch.set_num_threads(2)
    run_main("--steps 1")
    assert torch.get_num_threads() == 1


def test_command_solves_cartpole():
    flags = "--double", "--env", "CartPole-v1", "--seed", str(SEED)
    output = subprocess.check_output([sys.executable, ddqn.__file__, *flags], text=True)
    assert "Solved after" in output
    independent_score = lab.evaluate(*lab.load(*Path("runs").iterdir()))
    assert independent_score.return_mean >= gym.spec("CartPole-v1").reward_threshold


# Parity with the lab


@pytest.mark.parametrize(
    "flags",
    [
        "--double",
        "--preset parallel --num-envs 3 --env MountainCar-v0",
        "--preset polyak --env FrozenLake-v1 --huber-delta 0.5 --max-grad-norm 0.1",
        "--preset replay --buffer-size 330",
        "--preset parallel --num-envs 1",
    ],
)
def test_main_learns_the_same_weights_as_the_lab(run_main, monkeypatch, flags):
    flags += f" --steps 400 --hidden 16 8 --seed {SEED}"
    monkeypatch.setattr(ddqn, "TEST_EPISODES", 1)
    run_main(f"{flags} --out reference")
    monkeypatch.setattr(sys, "argv", f"ddqn {flags} --eval-episodes 1 --out lab".split())
    lab.main()
    reference_network, _ = lab.load("reference")
    lab_network, _ = lab.load("lab")
    assert torch.equal(get_weights(reference_network), get_weights(lab_network))


# The code in the documentation


def read_code_block(page, heading, language):
    section = (ROOT / page).read_text("utf-8").split(f"# {heading}\n")[1]
    return section.split(f"```{language}\n")[1].split("```")[0]


def import_edited_source(heading):
    """Import a copy of ddqn.py with the diff under `heading` in docs/extending.md applied."""
    source = SOURCE
    for hunk in read_code_block("docs/extending.md", heading, "diff").split("@@")[2::2]:
        lines = hunk.splitlines(keepends=True)[1:]
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert source.count(old) == 1
        source = source.replace(old, new)
    return import_source(source)


def import_source(source):
    Path("edited.py").write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location("edited", "edited.py")
    sys.modules["edited"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_source_in_readme_loads_and_renders_a_model(run_main, monkeypatch, capsys):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run_main("--steps 1 --out runs/a")
    exec(read_code_block("README.md", "Using an agent", "python"), {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("Episode(total_reward=")


def test_source_in_readme_plots_predicted_and_actual_values(run_main):
    pyplot = pytest.importorskip("matplotlib.pyplot", reason="needs the plot extra")
    for name in "dqn", "double":
        run_main(f"--steps 2 --eval-every 1 --out runs/{name}")
    pyplot.figure()
    exec(read_code_block("README.md", "Comparing runs", "python"), {})
    curves = {line.get_label(): line.get_ydata().tolist() for line in pyplot.gca().lines}
    assert curves["double q_actual"] == read_metrics("q_actual", "runs/double")
    assert curves["dqn q_predicted"] == read_metrics("q_predicted", "runs/dqn")


def test_source_with_postponed_annotations_learns_the_same(run_main, monkeypatch):
    flags = "--double --steps 4e2 --hidden 8 --goal inf"
    run_main(f"{flags} --out plain")
    postponed = import_source(SOURCE.replace("import argparse", POSTPONED + "import argparse"))
    monkeypatch.setattr(ddqn, "main", postponed.main)
    run_main(f"{flags} --out postponed")
    expected, model = (torch.load(f"{name}/model.pt") for name in ("plain", "postponed"))
    assert repr(model["config"]) == repr(expected["config"])
    assert_close(model["weights"], expected["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("terminated, truncated", [(True, False), (False, True)])
def test_source_with_3_step_returns_spans_no_episode_end(monkeypatch, terminated, truncated):
    monkeypatch.setattr("test_ddqn.ddqn", import_edited_source("3-step returns"))
    env = StepCounterEnv(4, terminated, truncated, get_reward=lambda t: 8)
    settings = dict(gamma=0.5, epsilon_start=0, epsilon_end=0)
    buffer = run_collector([env], make_constant_network(1, 0), iterations=8, **settings)
    episode = [
        ddqn.Transition(state=0, action=0, reward=14, next_state=3, discount=0.125),
        ddqn.Transition(state=1, action=0, reward=14, next_state=4, discount=0.125 * truncated),
        ddqn.Transition(state=2, action=0, reward=12, next_state=4, discount=0.25 * truncated),
        ddqn.Transition(state=3, action=0, reward=8, next_state=4, discount=0.5 * truncated),
    ]
    assert read_buffer(buffer) == sorted(2 * episode)


def test_source_with_a_plain_new_field_has_its_flag():
    parser = import_edited_source("Boltzmann exploration").build_parser()
    assert parser.parse_args(["--temperature", "0.5"]).temperature == 0.5


def test_source_with_boltzmann_exploration_follows_the_softmax():
    edited = import_edited_source("Boltzmann exploration")
    env = StepCounterEnv()
    collector = edited.Collector(edited.Config(temperature=0.5), [env], make_rng())
    for _ in range(4000):
        collector.collect(make_constant_network(500, 500.5), edited.ReplayBuffer(1, make_rng()))
    expected_probability = math.e / (1 + math.e)
    assert np.mean(env.actions) == approx(expected_probability, abs=0.03)


@pytest.mark.parametrize("step, expected", [(0, 1), (10_000, 0.65), (20_000, 0.3)])
def test_source_with_linear_epsilon_decays_linearly(step, expected):
    assert import_edited_source("A linear ε").epsilon_at(step, Config()) == approx(expected)


def test_source_with_sarsa_learns_the_values_of_the_behavior_policy(monkeypatch):
    monkeypatch.setattr("test_ddqn.ddqn", import_edited_source("A SARSA target"))
    settings = dict(gamma=0.8, epsilon_end=1, lr=0.002, batch_size=256, eval_every=10**6)
    network = run_training(ChainEnv, steps=5000, **settings)
    expected = ChainEnv.run_value_iteration(gamma=0.8, get_state_value=np.mean)
    assert ddqn.q_values(network, np.eye(3)) == approx(expected, abs=0.08)


def test_source_with_td_error_column_logs_the_mean_absolute_error(monkeypatch):
    monkeypatch.setattr("test_ddqn.ddqn", import_edited_source("A column for the TD error"))
    run_training(ChainEnv, steps=9, eval_every=3, huber_delta=0)  # the loss is then the MAE
    assert read_metrics("td_error") == approx(read_metrics("loss"), nan_ok=True)


def test_transition_prints_as_numbers():
    buffer = run_collector([StepCounterEnv()], make_constant_network(3, 4), iterations=1)
    expected = "reward=1.0, next_state=array([1.], dtype=float32), discount=0.99"
    assert expected in str(buffer.transitions[0])
