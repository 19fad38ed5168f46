import importlib
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import make_test_config, read_summary
from torch import nn

import ddqn_lab as lab
from test_ddqn import StepCounterEnv


def compute_setup(settings=(), make_env=StepCounterEnv, **hooks):
    shutil.rmtree("run", ignore_errors=True)
    lab.train(make_test_config(steps=1, **dict(settings)), make_env, out="run", **hooks)
    return read_summary()["setup"]


class OverridingAgent(lab.Agent):
    def sync(self):
        pass


def test_setup_differs_between_environments_networks_and_hooks():
    variants = [
        {},
        dict(make_env=partial(StepCounterEnv, 6)),
        dict(make_env=partial(StepCounterEnv, 7)),
        *(dict(make_network=lambda *_, b=bias: nn.Linear(1, 2, b)) for bias in (True, False)),
        *(dict(make_env=lambda n=length: StepCounterEnv(n)) for length in (6, 7)),
        dict(make_agent=OverridingAgent),
        dict(loop=partial(lab.learn)),
    ]
    assert len({compute_setup(**hooks) for hooks in variants}) == len(variants)


def test_setup_ignores_settings():
    assert compute_setup() == compute_setup(dict(seed=1, hidden=4))


def test_setup_ignores_attributes_that_each_instance_draws():
    class RandomWindEnv(StepCounterEnv):
        def __init__(self):
            super().__init__()
            self.wind = torch.rand(1).item()

    assert compute_setup(dict(seed=1), RandomWindEnv) == compute_setup(dict(seed=2), RandomWindEnv)


def test_setup_changes_with_the_source_of_a_hooks_base_class(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    setups = []
    for body in "pass", "self.updates += 0", "pass":
        source = f"import ddqn_lab\nclass Base(ddqn_lab.Agent):\n    def sync(self): {body}\n"
        Path("base.py").write_text(source, "utf-8")
        sys.modules.pop("base", None)
        importlib.invalidate_caches()
        derived_class = type("Derived", (importlib.import_module("base").Base,), {})
        setups.append(compute_setup(make_agent=derived_class))
    original, edited, reverted = setups
    assert original == reverted != edited


PROGRAM = """
import ddqn_lab, gymnasium, sys
class SetEnv(gymnasium.Wrapper):
    def step(self, action):
        assert "a" in {"a", "b", "c", "d"}
        return self.env.step(action)
make_env = lambda: SetEnv(gymnasium.make("CartPole-v1"))
ddqn_lab.train(ddqn_lab.Config(steps=1, eval_episodes=1), make_env, out=sys.argv[1])
"""


@pytest.mark.slow
def test_setup_ignores_the_hash_seed_and_the_source_of_the_plot():
    root = Path(lab.__file__).parents[1]
    shutil.copytree(root / "ddqn_lab", "ddqn_lab")
    shutil.copy(root / "ddqn.py", ".")
    Path("program.py").write_text(PROGRAM, "utf-8")
    for hash_seed in "1", "2":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        subprocess.run([sys.executable, "program.py", hash_seed], env=environment, check=True)
        Path("ddqn_lab/plot.py").write_text("# edited", "utf-8")
    assert read_summary("1")["setup"] == read_summary("2")["setup"]
