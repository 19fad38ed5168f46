"""The recipes in docs/usage.md."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_fast_config

import ddqn_lab as lab


def read_recipes(heading):
    section = (Path(lab.__file__).parents[1] / "docs/usage.md").read_text("utf-8")
    section = section.split(f"# {heading}\n")[1].split("\n#")[0]
    return [block.split("```")[0] for block in section.split("```python\n")[1:]]


@pytest.fixture
def cartpole_run():
    return lab.train(make_fast_config(steps=16, eval_episodes=5), out="runs/a")


def test_recipe_scores_a_heuristic_on_the_agents_episodes(cartpole_run):
    namespace = {}
    exec(*read_recipes("Compare with a heuristic"), namespace)
    assert namespace["agent"].returns == cartpole_run.score.returns
    assert len(namespace["differences"]) == 5


def test_recipe_saves_a_video(cartpole_run):
    image_module = pytest.importorskip("PIL.Image", reason="needs the plot extra")
    exec(*read_recipes("Record a video"), {})
    assert image_module.open("agent.gif").n_frames > 1


@pytest.mark.slow
def test_recipe_deploys_a_dict_policy_without_the_lab():
    export, deploy = read_recipes("Deploy a policy")
    namespace = {}
    exec(export.replace("300_000", "800"), namespace)
    check = "import sys; assert 'ddqn_lab' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", f"{deploy}\n{check}"], text=True)
    select_action = lab.policy(namespace["network"], namespace["make_env"]())
    observation = {"action_mask": [1, 1, 0, 0, 0, 0], "observation": 314}
    assert int(output) == select_action(observation)
