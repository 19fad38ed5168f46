import math
import os
import re
import shlex
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import pytest
from helpers import (
    assert_same_weights,
    make_fault_injector,
    make_test_config,
    read_rows,
    read_summary,
)
from torch import nn

import ddqn_lab as lab
from ddqn_lab import PRESETS, Config, cli
from test_ddqn import SEED, StepCounterEnv


def make_linear_network(shape, action_count):
    return nn.Linear(*shape, action_count)


# Flags


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--gamma 1.5", "gamma must be in [0, 1], got 1.5"),
        ("--steps 2.5", "steps must be an integer, got 2.5"),
        ("--buffer-size 1e12 --steps 1e12", "GB of memory"),
        ("--env CartPol-v1", "Did you mean: `CartPole`"),
        ("--env-kwargs color", "NAME=VALUE, got color"),
        ("--env-kwargs is_slippery=False,map_name=8x8", "NAME=VALUE"),
        ("--env-kwargs is_slippery=False, map_name=8x8", "NAME=VALUE"),
        ("--env-kwargs x={[]:1}", "invalid literal"),
        ("--resume ''", "--resume must be a path, got an empty string"),
        ("--init-from ''", "--init-from must be a path"),
        ("--out ''", "--out must be a path"),
        ("--render", "add --load"),
        ("--preset slow", "invalid choice"),
        ("--load missing.pt", "no file missing.pt"),
        ("--load missing.pt --lr 0.1", "drop lr"),
        ("--resume missing", "no file missing"),
        ("--resume a --out b", "drop --out b"),
        ("--init-from missing.pt", "no file missing.pt"),
    ],
)
def test_main_names_invalid_input_and_writes_nothing(
    run_cli, monkeypatch, capsys, arguments, message
):
    monkeypatch.setattr(lab.Collector, "collect", None)  # or input that is accepted would train
    assert message in f"{run_cli(arguments)} {capsys.readouterr().err}"
    assert not os.listdir()


def test_main_names_a_missing_extra(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    assert "gymnasium[box2d]" in run_cli("--env LunarLander-v3")


def test_main_flags_override_a_preset_in_any_order(run_cli):
    run_cli("--no-layer-norm --steps 1e1 --preset fast --hidden 3 4 --out run")
    _, config = lab.load("run")
    assert config == Config(**PRESETS["fast"] | dict(layer_norm=False, steps=10, hidden=(3, 4)))


def test_main_flags_override_a_programs_defaults():
    lab.main(dict(steps=1, out="run"), recipe=dict(steps=9, eval_episodes=2))
    _, config = lab.load("run")
    assert config == Config(steps=1, eval_episodes=2)


def test_main_help_groups_the_flags_by_phase(run_cli, capsys):
    run_cli("--help")
    text = capsys.readouterr().out
    indices = [
        text.index(item) for item in ("collect:", "50000", "update:", "sync:", "\nlab:", "fitted")
    ]
    assert indices == sorted(indices)


@pytest.mark.parametrize(
    "text, expected",
    [("True", True), ("false", False), ("none", None), ("-inf", -math.inf), ("8x8", "8x8")],
)
def test_parse_keyword_reads_literals_in_any_case(text, expected):
    assert cli.parse_keyword(f"x={text}") == ("x", expected)


def test_main_accumulates_env_kwargs(run_cli):
    flags = "--env-kwargs is_slippery=False --env-kwargs map_name=8x8"
    run_cli(f"--env FrozenLake-v1 {flags} --steps 1 --eval-episodes 1 --out run")
    assert read_summary()["config"]["env_kwargs"] == dict(is_slippery=False, map_name="8x8")


def test_main_with_a_custom_network_rejects_the_flags_of_mlp(run_cli):
    message = run_cli("--hidden 8 --layer-norm", make_network=make_linear_network)
    assert "own network, so drop hidden, layer_norm" in message


def test_main_with_a_custom_network_omits_the_presets_mlp_settings(run_cli):
    run_cli("--preset fast --steps 1 --out run", make_network=make_linear_network)
    expected = dict(n_step=8, layer_norm=False, auto_scale=False)
    assert read_summary()["config"].items() >= expected.items()


# Output


def test_main_creates_a_directory_named_after_the_environment(run_cli):
    run_cli("--steps 1 --env gymnasium:CartPole-v1")
    (directory,) = Path("runs").iterdir()
    assert re.fullmatch(r"gymnasium-CartPole-v1_\d{8}-\d{6}_\d+", directory.name)


def test_main_prints_the_command_that_renders_the_model(monkeypatch, capsys):
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "program", "--flag"])
    monkeypatch.setattr(sys, "argv", ["program.py", "--flag"])
    lab.main(dict(steps=1, env="gymnasium:CartPole-v1", out="my run"))
    flags = "--load 'my run/model.pt' --env gymnasium:CartPole-v1 --render"
    expected = f"Watch it: {shlex.quote(sys.executable)} -m program {flags}"
    assert capsys.readouterr().out.splitlines()[-1] == expected


@pytest.mark.parametrize("is_terminal", [True, False])
def test_main_shows_a_progress_bar_only_on_a_terminal(run_cli, monkeypatch, capsys, is_terminal):
    for stream in sys.stdout, sys.stderr:
        monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    run_cli("--steps 10")
    assert ("step/s" in capsys.readouterr().err) == is_terminal


def test_main_load_repeats_the_score(run_cli, capsys):
    result = lab.train(make_test_config(), None, make_linear_network, out="run")
    run_cli("--load run", make_network=make_linear_network)
    assert capsys.readouterr().out == f"CartPole-v1: {result.score}\n"


def test_main_load_uses_the_programs_factory(run_cli, capsys):
    lab.train(make_test_config(), StepCounterEnv, out="run")
    run_cli("--load run", make_env=StepCounterEnv)
    assert "return 5.00" in capsys.readouterr().out


def test_main_resume_takes_the_saved_settings(run_cli):
    run_cli("--preset fast --steps 480 --eval-every 160 --eval-episodes 2 --out short")
    run_cli("--preset fast --steps 800 --eval-every 160 --eval-episodes 2 --out long")
    run_cli("--resume short --steps 800")
    assert_same_weights(lab.load("short")[0], lab.load("long")[0])


@pytest.mark.parametrize("flag", ["--load", "--resume", "--init-from"])
def test_main_imports_a_module_only_when_the_user_names_it(run_cli, flag):
    Path("custom.py").write_text(CUSTOM_MODULE, "utf-8")
    run_cli("--env custom:Custom-v0 --steps 9 --out run")
    del sys.modules["custom"], gym.registry["Custom-v0"]
    assert "add --env custom:Custom-v0" in run_cli(f"{flag} run")
    assert "custom" not in sys.modules


def test_main_load_evaluates_on_the_programs_held_out_environment(run_cli, capsys):
    hooks = dict(make_env=StepCounterEnv, make_eval_env=partial(StepCounterEnv, 3))
    lab.train(make_test_config(), out="run", **hooks)
    run_cli("--load run", **hooks)
    assert "return 3.00" in capsys.readouterr().out


# Hints

CUSTOM_MODULE = "import gymnasium\ngymnasium.register('Custom-v0', 'test_ddqn:StepCounterEnv')"


def paste_command(run_cli, text, label, **hooks):
    """Run the flags of the command that `text` gives after `label`."""
    command = next(line for line in text.splitlines() if line.startswith(label))
    return run_cli(command[re.search(" --(resume|load)", command).start() :], **hooks)


@pytest.fixture
def custom_env_id():
    Path("custom.py").write_text(CUSTOM_MODULE, "utf-8")
    yield "custom:Custom-v0"
    del sys.modules["custom"], gym.registry["Custom-v0"]


def test_hint_to_resume_works_for_a_module_id(run_cli, capsys, custom_env_id):
    make_collector = make_fault_injector(5, partial(signal.raise_signal, signal.SIGINT))
    run_cli(f"--env {custom_env_id} --steps 9 --out 'my run'", make_collector=make_collector)
    paste_command(run_cli, capsys.readouterr().err, "Continue it:")
    assert read_summary("my run")["steps"] == 9


def test_hint_to_use_the_model_works_without_a_render_mode(run_cli, capsys, custom_env_id):
    run_cli(f"--env {custom_env_id} --steps 9")
    paste_command(run_cli, capsys.readouterr().out, "Score it:")
    assert "return 5.00" in capsys.readouterr().out


def test_hint_to_use_the_model_works_for_a_vector_factory(run_cli, capsys):
    hooks = dict(make_vector_env=lambda count: gym.vector.SyncVectorEnv([StepCounterEnv] * count))
    run_cli("--steps 9", **hooks)
    paste_command(run_cli, capsys.readouterr().out, "Score it:", **hooks)
    assert "return 5.00" in capsys.readouterr().out


def test_hint_to_name_the_module_works_as_a_flag_and_as_a_keyword(run_cli, custom_env_id):
    run_cli(f"--env {custom_env_id} --steps 9 --out run")
    assert run_cli("--load run " + run_cli("--load run").split("add ")[1]) is None
    with pytest.raises(lab.InputError) as error:
        lab.load("run")
    _, config = eval(f"lab.load('run', {str(error.value).split('`')[1]})")
    assert config.env == custom_env_id


def test_hint_to_resume_works_as_a_keyword():
    config = make_test_config()
    make_collector = make_fault_injector(5, partial(signal.raise_signal, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as error:
        lab.train(config, out="run", make_collector=make_collector)
    keyword = "".join(note.split("`")[1] for note in error.value.__notes__ if "`" in note)
    assert eval(f"lab.train(config, out='run', {keyword})").steps == config.steps


@pytest.mark.parametrize(
    "hint, expected",
    [
        ("pass `num_envs=1, eval_envs=1`", dict(num_envs=1, eval_envs=1)),
        ("set `auto_scale=True`", dict(auto_scale=True)),
        ("set `max_episode_steps=1000`", dict(max_episode_steps=1000)),
    ],
)
def test_suggested_settings_parse_as_flags(hint, expected):
    _, *flags = shlex.split(cli.convert_hints(hint))
    assert vars(lab.make_parser().parse_args(flags)) == expected


# Errors and signals


def test_main_reports_divergence_with_its_step(run_cli):
    assert run_cli(f"--lr 1e9 --seed {SEED} --out run").startswith("error: diverged at step 32")


def test_main_reports_an_interrupt_and_how_to_continue(run_cli, monkeypatch, capsys):
    monkeypatch.setattr(lab.Collector, "collect", Mock(side_effect=KeyboardInterrupt))
    run_cli("--out run")
    expected = "\nInterrupted\nThe run is saved in run\nContinue it: .* --resume run\n"
    assert re.fullmatch(expected, capsys.readouterr().err)


def test_main_exits_with_130_on_an_interrupt_before_the_run(run_cli, monkeypatch):
    monkeypatch.setattr(gym, "make", Mock(side_effect=KeyboardInterrupt))
    assert run_cli("") == 130


def start_command(flags):
    environment = os.environ | {"PYTHONPATH": str(Path(lab.__file__).parents[1])}
    command = sys.executable, "-m", "ddqn_lab", *shlex.split(flags)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(command, env=environment, **pipes)


@pytest.mark.slow
def test_command_solves_cartpole_with_the_fast_preset():
    output, _ = start_command(f"--preset fast --seed {SEED} --out run").communicate()
    assert "Solved after" in output
    assert read_summary()["return_mean"] >= gym.spec("CartPole-v1").reward_threshold


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(
    "name, expected_code",
    [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129), ("SIGKILL", -9), ("closed pipe", 141)],
)
def test_command_resumes_exactly_after_a_signal(run_cli, name, expected_code):
    flags = "--goal inf --hidden 8 --eval-every 400 --eval-episodes 1 --checkpoint-seconds 0.05"
    process = start_command(f"{flags} --out run")
    next(line for line in process.stdout if "400/" in line)
    if name != "closed pipe":
        process.send_signal(signal.Signals[name])
        assert "Traceback" not in process.stdout.read()
    process.stdout.close()
    assert process.wait() == expected_code
    steps = int(read_rows()[-1]["step"]) + 800
    run_cli(f"--resume run --steps {steps}")
    run_cli(f"{flags} --steps {steps} --out uninterrupted")
    losses, expected = ([row["loss"] for row in read_rows(out)] for out in ("run", "uninterrupted"))
    assert losses == expected
