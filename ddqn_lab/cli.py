"""The command line: `python -m ddqn_lab`, and the installed `ddqn`."""

import argparse
import ast
import os
import re
import shlex
import sys
import time
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any

import gymnasium as gym
from tqdm import tqdm

import ddqn
from ddqn_lab.callbacks import ProgressBar
from ddqn_lab.checkpoints import read_checkpoint
from ddqn_lab.config import MLP_FIELDS, OUTPUT_FIELDS, PRESETS, Config
from ddqn_lab.errors import DivergenceError, InputError, Terminated
from ddqn_lab.evaluation import evaluate
from ddqn_lab.rendering import make_rendered_env
from ddqn_lab.runs import train
from ddqn_lab.serialization import load, read_model, restore_config
from ddqn_lab.trainer import RESULT_NOTE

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


def print_line(text: str) -> None:
    try:
        with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
            print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python reports it again at exit
        raise Terminated(SIGPIPE_EXIT_CODE) from None


def run_load_command(flags: dict[str, Any], hooks: dict[str, Any]) -> None:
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
    network, config = load(path, make_env, hooks.get("make_network"), **flags)
    if render:
        config = replace(config, eval_envs=1)
        make_env = make_env or partial(make_rendered_env, config)
    print_line(f"{config.env or path}: {evaluate(network, config, make_env)}")


def resolve_settings(flags: dict[str, Any], has_custom_network: bool) -> dict[str, Any]:
    """Return the preset's settings with the flags on top."""
    flags = dict(flags)
    preset = PRESETS.get(flags.pop("preset", ""), {})
    if has_custom_network:  # or the run would record settings that it ignores
        if ignored := [name for name in MLP_FIELDS if name in flags]:
            raise InputError(f"this program has its own network, so drop {', '.join(ignored)}")
        preset = {name: value for name, value in preset.items() if name not in MLP_FIELDS}
    return preset | flags


def make_fine_tuning_config(model: dict[str, Any], has_make_env: bool, settings: Any) -> Config:
    """Return the model's config with `settings` on top, less what applied only to its own run."""
    saved_env = model["config"].get("env")
    dropped = ["device", "threads", *OUTPUT_FIELDS]
    if settings.get("env", saved_env) != saved_env:
        dropped += ["env_kwargs", "max_episode_steps", "goal"]
    kept = {name: value for name, value in model["config"].items() if name not in dropped}
    return restore_config({"config": kept}, has_make_env, **settings)


def run_train_command(flags: dict[str, Any], defaults: Any, hooks: dict[str, Any]) -> None:
    if flags.pop("render", False):
        raise InputError("--render displays a saved model, so add --load DIR")
    out = flags.pop("out", None)
    resume = flags.pop("resume", None)
    init_from = flags.pop("init_from", None)
    settings = resolve_settings(flags, bool(hooks.get("make_network")))
    if resume and out not in (None, resume):
        raise InputError(f"--resume writes to {resume}, so drop --out {out}")
    if resume:
        config = restore_config(read_checkpoint(resume), "make_env" in hooks, **settings)
    elif init_from:
        config = make_fine_tuning_config(read_model(init_from), "make_env" in hooks, settings)
    else:
        config = Config(**dict(defaults) | settings)
    env_name = re.sub(r"\W+", "-", config.env)
    out = resume or out or f"runs/{env_name}_{time.strftime('%Y%m%d-%H%M%S')}_{os.getpid()}"
    if sys.stdout.isatty() and sys.stderr.isatty():
        hooks = hooks | {"callbacks": [ProgressBar(), *hooks.get("callbacks", ())]}
    train(config, out=out, log=print_line, init_from=init_from, resume=bool(resume), **hooks)
    program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]  # such as -m ddqn_lab
    env_flags = ["--env", config.env] if ":" in config.env else []
    command = [sys.executable, *program, "--load", f"{out}/model.pt", *env_flags, "--render"]
    print_line(f"Watch it: {shlex.join(command)}")


def get_notes(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", []) if note != RESULT_NOTE]


def main(flags: dict[str, Any] | None = None, recipe: Any = (), **hooks: Any) -> None:
    """Run the command line. `recipe` holds default settings, and `hooks` are passed to `train`."""
    flags = vars(make_parser().parse_args()) if flags is None else dict(flags)
    sys.path.append(os.getcwd())  # where the module of a module:Id is expected
    try:
        if "env_kwargs" in flags:
            flags["env_kwargs"] = dict(map(parse_keyword, flags["env_kwargs"]))
        if "load" in flags:
            run_load_command(flags, hooks)
        else:
            run_train_command(flags, recipe, hooks)
    except (InputError, DivergenceError, gym.error.DependencyNotInstalled) as error:
        sys.exit("\n".join([f"error: {error}", *get_notes(error)]))
    except KeyboardInterrupt as error:
        print("\nInterrupted", *get_notes(error), sep="\n", file=sys.stderr)
        sys.exit(130)
