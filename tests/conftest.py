"""Fixtures for the tests of the lab and the examples."""

import os
import runpy
import shlex
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, settings

import ddqn_lab as lab
from test_ddqn import isolate_test  # noqa: F401

if "MUTANT_UNDER_TEST" in os.environ:  # mutmut needs only the failure, and not a minimal example
    settings.register_profile("mutants", settings(), phases=[Phase.explicit, Phase.generate])
    settings.load_profile("mutants")


@pytest.fixture(autouse=True)
def reset_signal_handlers():
    """A background job starts with some signals ignored, and a test runner may handle others."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(getattr(signal, "SIGHUP", signal.SIGTERM), signal.SIG_DFL)


@pytest.fixture(autouse=True)
def isolate_imports_and_display(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])  # `main` appends the working directory
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


@pytest.fixture
def run_cli(monkeypatch):
    """Run the command line in this process. Return its error message or exit code, if any."""

    def run(arguments, **hooks):
        monkeypatch.setattr(sys, "argv", ["ddqn", *shlex.split(arguments)])
        try:
            lab.main(**hooks)
        except SystemExit as error:
            return error.code or None

    return run


@pytest.fixture
def run_example(monkeypatch):
    """Run a script of examples/ in this process."""

    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *shlex.split(arguments)])
        path = Path(__file__).parents[1] / "examples" / f"{name}.py"
        runpy.run_path(str(path), run_name="__main__")

    return run
