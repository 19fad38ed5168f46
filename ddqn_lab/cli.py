"""The command line: `python -m ddqn_lab`, and the installed `ddqn`."""

import argparse
import ast
import os
import re
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypedDict, Unpack

import gymnasium as gym
from tqdm import tqdm

import ddqn
from ddqn_lab.config import MLP_FIELDS, OUTPUT_FIELDS, PRESETS, Config
from ddqn_lab.envs.factory import MakeEnv
from ddqn_lab.envs.rendering import can_render, make_rendered_env
from ddqn_lab.envs.vector_factory import MakeVectorEnv, make_single_instance_env
from ddqn_lab.errors import DivergenceError, InputError, Terminated
from ddqn_lab.evaluation.policies import evaluate
from ddqn_lab.learning.agents import MakeAgent
from ddqn_lab.learning.networks import MakeNetwork
from ddqn_lab.storage.checkpoints import read_checkpoint
from ddqn_lab.storage.models import load, read_model, restore_config
from ddqn_lab.training.assembly import Loop, MakeCollector, train
from ddqn_lab.training.callbacks import Callback, ProgressBar
from ddqn_lab.training.savers import RESUME_NOTE
from ddqn_lab.training.trainer import RESULT_NOTE, TrainResult

type Flags = dict[str, Any]
SIGPIPE_EXIT_CODE = 141
GROUP_TITLES = {  # by the first field of each group of flags
    "num_envs": "1. collect",
    "double": "2. update",
    "sync_every": "3. sync",
    "env_kwargs": "lab",
}
LOAD_FIELDS = (
    "env", "env_kwargs", "seed", "eval_episodes", "eval_envs", "max_episode_steps", "device",
    "threads", "vectorization_mode",
)  # fmt: skip


class HookArguments(TypedDict, total=False):
    make_env: MakeEnv
    make_eval_env: MakeEnv
    make_vector_env: MakeVectorEnv
    make_network: MakeNetwork
    make_agent: MakeAgent
    make_collector: MakeCollector
    loop: Loop
    callbacks: Sequence[Callback]


def make_parser() -> argparse.ArgumentParser:
    presets = [f"  {name:9}{settings}" for name, settings in PRESETS.items()]
    parser = argparse.ArgumentParser(
        description="Train and evaluate DQN, Double DQN and other Q-learning variants.",
        usage="%(prog)s [--preset NAME] [flags] | --resume DIR | --load MODEL [--render]",
        epilog="\n".join(["presets:", *presets]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # an omitted flag must not override the preset
    )
    add_argument = parser.add_argument
    add_argument("--preset", choices=PRESETS, metavar="NAME", help="a group of settings; see below")
    add_argument("--out", metavar="DIR", help="output directory (a new one under runs/)")
    add_argument("--resume", metavar="DIR", help="continue the run in this directory")
    add_argument("--init-from", metavar="MODEL", help="start a new run from a saved model")
    add_argument("--load", metavar="MODEL", help="evaluate a saved model")
    add_argument("--render", action="store_true", help="with --load, display the episodes")
    for setting in fields(Config):
        if setting.name in GROUP_TITLES:
            add_argument = parser.add_argument_group(GROUP_TITLES[setting.name]).add_argument
        options: dict[str, Any] = dict(type=ddqn.parse_number, metavar="N")
        if setting.type is bool:
            options = dict(action=argparse.BooleanOptionalAction)
        elif setting.type is str:
            options = dict(metavar="NAME")
        elif setting.name == "hidden":
            options["nargs"] = "*"
        elif setting.name == "env_kwargs":
            options = dict(metavar="NAME=VALUE", nargs="*", action="extend")
        help_text = f"{setting.doc or setting.name} ({setting.default})"
        add_argument("--" + setting.name.replace("_", "-"), help=help_text, **options)
    return parser


def parse_keyword(text: str) -> tuple[str, Any]:
    """Parse one NAME=VALUE of --env-kwargs. A value that is not a Python literal is a string."""
    name, separator, value = text.partition("=")
    has_stray_comma = re.search(r",(\w+=|$)", value)
    if not separator or has_stray_comma:
        raise InputError(f"--env-kwargs takes NAME=VALUE NAME=VALUE, got {text}")
    if value.lower() in ("true", "false", "none"):
        value = value.capitalize()
    if value.lower().lstrip("+-") in ("inf", "infinity"):
        return name, float(value)
    try:
        return name, ast.literal_eval(value)
    except ValueError, SyntaxError:
        return name, value
    except TypeError as error:
        raise InputError(f"--env-kwargs has an invalid literal, {text}: {error}") from None


def convert_hints(text: str) -> str:
    """Rewrite the settings that a message suggests, such as `num_envs=1`, as flags."""

    def format_flags(hint: re.Match[str]) -> str:
        settings = re.findall(r"(\w+)=('[^']*'|\w+)", hint[1])
        flags = [
            f"--{name.replace('_', '-')} {shlex.quote(value.strip("'"))}".removesuffix(" True")
            for name, value in settings
        ]
        return " ".join(flags)

    return re.sub(r"`(\w+=[^`]*)`", format_flags, text)


def print_line(text: str) -> None:
    try:
        with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
            print(convert_hints(text), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python reports it again at exit
        raise Terminated(SIGPIPE_EXIT_CODE) from None


def run_load_command(flags: Flags, hooks: HookArguments) -> None:
    path = flags.pop("load")
    render = flags.pop("render", False)
    if unsupported := [name for name in flags if name not in LOAD_FIELDS]:
        raise InputError(
            f"--load only evaluates, so drop {', '.join(unsupported)}; to train further, use "
            "--resume or --init-from"
        )
    if render:
        flags.setdefault("eval_episodes", 3)
    make_env = hooks.get("make_eval_env") or hooks.get("make_env")
    if not make_env and "make_vector_env" in hooks and "env" not in flags:
        is_from_factory = not read_model(path)["config"].get("env")
        make_single = partial(make_single_instance_env, hooks["make_vector_env"])
        make_env = make_single if is_from_factory else None
    network, config = load(path, make_env, hooks.get("make_network"), **flags)
    if render:
        config = replace(config, eval_envs=1)
        make_env = make_env or partial(make_rendered_env, config)
    print_line(f"{config.env or path}: {evaluate(network, config, make_env)}")


def resolve_settings(flags: Flags, has_custom_network: bool) -> Flags:
    """Return the preset's settings with the flags on top."""
    flags = dict(flags)
    preset = PRESETS.get(flags.pop("preset", ""), {})
    if has_custom_network:  # or the run would record settings that it ignores
        if ignored := [name for name in MLP_FIELDS if name in flags]:
            raise InputError(f"this program has its own network, so drop {', '.join(ignored)}")
        preset = {name: value for name, value in preset.items() if name not in MLP_FIELDS}
    return preset | flags


def make_fine_tuning_config(model: dict[str, Any], has_make_env: bool, settings: Flags) -> Config:
    """Return the model's config with `settings` on top, less what applied only to its own run."""
    saved_env = model["config"].get("env")
    dropped = ["device", "threads", *OUTPUT_FIELDS]
    if settings.get("env", saved_env) != saved_env:
        dropped += ["env_kwargs", "max_episode_steps", "goal"]
    kept = {name: value for name, value in model["config"].items() if name not in dropped}
    return restore_config(kept, has_make_env, **settings)


class CommandHints(Callback):
    """Prints the command that uses the saved model, or notes the one that resumes the run."""

    def __init__(self, out: str, has_factory: bool) -> None:
        self.out = out
        self.has_factory = has_factory  # --render cannot give a factory a render mode

    def format_command(self, *flags: str) -> str:
        program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]  # such as -m ddqn_lab
        env_id = self.trainer.config.env
        env_flags = ["--env", env_id] if ":" in env_id else []
        return shlex.join([sys.executable, *program, *flags, *env_flags])

    def on_training_end(self, result: TrainResult, error: BaseException | None) -> None:
        if error and RESUME_NOTE in error.__notes__:
            error.__notes__.remove(RESUME_NOTE)
            error.add_note(f"Continue it: {self.format_command('--resume', self.out)}")
        elif not error:
            command = self.format_command("--load", f"{self.out}/model.pt")
            is_visible = not self.has_factory and can_render(self.trainer.evaluator.instance.env)
            print_line(f"Watch it: {command} --render" if is_visible else f"Score it: {command}")


def run_train_command(flags: Flags, defaults: Flags, hooks: HookArguments) -> None:
    if flags.pop("render", False):
        raise InputError("--render displays a saved model, so add --load DIR")
    out = flags.pop("out", None)
    resume = flags.pop("resume", None)
    init_from = flags.pop("init_from", None)
    settings = resolve_settings(flags, bool(hooks.get("make_network")))
    has_factory = "make_env" in hooks or "make_vector_env" in hooks
    if resume and out not in (None, resume):
        raise InputError(f"--resume writes to {resume}, so drop --out {out}")
    if resume:
        config = restore_config(read_checkpoint(resume)["config"], has_factory, **settings)
    elif init_from:
        config = make_fine_tuning_config(read_model(init_from), has_factory, settings)
    else:
        config = Config(**defaults | settings)
    env_name = re.sub(r"\W+", "-", config.env)
    out = resume or out or f"runs/{env_name}_{time.strftime('%Y%m%d-%H%M%S')}_{os.getpid()}"
    bars = [ProgressBar()] if sys.stdout.isatty() and sys.stderr.isatty() else []
    hints = CommandHints(str(out), has_factory or "make_eval_env" in hooks)
    hooks["callbacks"] = [*bars, *hooks.get("callbacks", ()), hints]
    train(config, out=out, log=print_line, init_from=init_from, resume=bool(resume), **hooks)


def get_notes(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", []) if note != RESULT_NOTE]


def main(
    flags: Flags | None = None,
    recipe: Mapping[str, Any] | None = None,
    **hooks: Unpack[HookArguments],
) -> None:
    """Run the command line. `recipe` holds default settings, and `hooks` are passed to `train`."""
    flags = vars(make_parser().parse_args()) if flags is None else dict(flags)
    sys.path.append(os.getcwd())  # where the module of a module:Id is expected
    try:
        for name in "out", "resume", "init_from", "load":
            if flags.get(name) == "":  # as from an unset shell variable
                raise InputError(f"--{name.replace('_', '-')} must be a path, got an empty string")
        if "env_kwargs" in flags:
            flags["env_kwargs"] = dict(map(parse_keyword, flags["env_kwargs"]))
        if "load" in flags:
            run_load_command(flags, hooks)
        else:
            run_train_command(flags, dict(recipe or {}), hooks)
    except (InputError, DivergenceError, gym.error.DependencyNotInstalled) as error:
        sys.exit("\n".join([f"error: {convert_hints(str(error))}", *get_notes(error)]))
    except KeyboardInterrupt as error:
        print("\nInterrupted", *get_notes(error), sep="\n", file=sys.stderr)
        sys.exit(130)
