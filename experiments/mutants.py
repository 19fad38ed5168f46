"""Mutation testing: planted semantic faults, and mutmut's syntactic mutants."""

import ast
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import study

OUTCOMES = "killed", "timeout", "survived"  # any other outcome invalidates the count
FAULTS = {  # name: (correct code, faulty code)
    "networks swapped": ("(self.online, self.target, batch", "(self.target, self.online, batch"),
    "target from online": ("= target(batch.next_states)", "= online(batch.next_states)"),
    "double selects in s": ("online(batch.next_states)", "online(batch.states)"),
    "y broadcasts": ("next_actions).squeeze(1)", "next_actions)"),
    "update on s'": ("self.online(batch.states)", "self.online(batch.next_states)"),
    "target is online": ("copy.deepcopy(self.online)", "self.online"),
    "target acts": ("collect(agent.online,", "collect(agent.target,"),
    "sync on env steps": ("agent.updates %", "collector.steps %"),
    "time limit is terminal": ("0.0 if terminated", "0.0 if terminated or truncated"),
    "terminal at limit bootstraps": ("0.0 if terminated", "0.0 if terminated and not truncated"),
    "reset state stored as s'": ("float(reward), next_state,", "float(reward), self.states[i],"),
    "one seed for all episodes": ("[i].reset()", "[i].reset(seed=self.config.seed)"),
    "median for the return": ("np.mean(episodes,", "np.median(episodes,"),
    "solved without a margin": (" - SOLVED_MARGIN * standard_error", ""),
    "solved on 10 episodes": ("run_episodes(network, env, config.gamma, TEST_EPISODES)", "mean, 0"),
    "every evaluation episode seeded": ("_ = env.reset()", "_ = env.reset(seed=0)"),
    "dtype from the values": ("np.array(values, dtype)", "np.array(values)"),
    "state aliased": ("state = copy.copy(self.states[i])  #", "state = self.states[i]  #"),
    "flag ignored": ("Config(**preset | arguments)", "Config(**arguments | dict(double=False))"),
    "another default": ("default=0.0007", "default=0.001"),
    "best network aliased": ("copy.deepcopy(agent.online)", "agent.online"),
}
LAB_FAULTS = {  # name: (module, test file, correct code, faulty code)
    "n-step cut by instance 0": ("learning/collector", "collector", "greedy[i] or", "greedy[0] or"),
    "another return reset": ("learning/collector", "collector", "[i] = 0.0", "[0] = 0.0"),
    "twins share a seed": ("learning/agents", "agents", "int(rng.integers(2**31))", "config.seed"),
    "negative rewards ignored": ("learning/normalization", "normalization", "s.abs()", "s.relu()"),
    "an outlier shrinks the range": (
        "learning/normalization", "normalization", "largest.maximum(inliers", "(inliers",
    ),
    "every episode seeded": ("evaluation/episodes", "episodes", "[None] * size", "seeds[:size]"),
    "a lucky row replaces": ("evaluation/selection", "selection", "not best.is_final:", "True:"),
    "checkpoint interval not restarted": (
        "training/savers", "checkpoints", "state)\n        self.save_time =", "state)\n        _ =",
    ),
    "newer model ignored": ("training/resuming", "resuming", "trainer.selector.restore_best", "id"),
    "--load ignores make_eval_env": ("cli", "cli", 'hooks.get("make_eval_env") or ', ""),
    "autoreset not cancelled": ("envs/native", "native", "self.awaits_reset[is_reset] = False", ""),
    "workers ignore the seed": ("envs/subprocess", "subprocess", "factory.config.seed, ", ""),
    "cuts not reported": ("evaluation/episodes", "subprocess", " | is_endless", ""),
    "mean, not median curve": ("plot", "plot", "np.nanmedian", "np.nanmean"),
}  # fmt: skip
LAB_MODULES = {  # those that decide a result or keep it, and the test files that cover them
    "envs/base envs/sync envs/native envs/subprocess": "backends native subprocess",
    "learning/agents learning/averaging learning/collector": "agents averaging collector",
    "learning/frames learning/replay": "replay",
    "learning/networks learning/normalization": "masks networks normalization",
    "evaluation/criterion evaluation/episodes evaluation/selection": "criterion episodes selection",
    "storage/checkpoints training/resuming training/savers": "checkpoints resuming callbacks",
    "cli": "cli",
}


def copy_project(destination: Path) -> None:
    for name in "ddqn_lab", "examples", "experiments", "tests":
        shutil.copytree(name, destination / name, dirs_exist_ok=True)
    for name in "ddqn.py", "test_ddqn.py", "README.md", "pyproject.toml":
        shutil.copy(name, destination)


def passes_tests(path: str, test_path: str, correct: str = "", faulty: str = "") -> bool:
    """Return whether the tests in `test_path` pass with `faulty` in place of `correct`."""
    source = Path(path).read_text("utf-8")
    assert not correct or source.count(correct) == 1, f"{correct!r} must occur once in {path}"
    with TemporaryDirectory() as directory:
        copy_project(Path(directory))
        Path(directory, path).write_text(source.replace(correct, faulty), "utf-8")
        command = sys.executable, "-m", "pytest", "-x", test_path
        status = subprocess.run(command, cwd=directory, capture_output=True).returncode
    assert status in (0, 1), "the fault broke the import, which proves nothing about the tests"
    return status == 0


def faults() -> None:
    cases = {name: ("ddqn.py", "test_ddqn.py", *codes) for name, codes in FAULTS.items()}
    for name, (module, test_name, correct, faulty) in LAB_FAULTS.items():
        cases[name] = f"ddqn_lab/{module}.py", f"tests/test_{test_name}.py", correct, faulty
    controls = {case[:2] for case in cases.values()}
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda case: passes_tests(*case), controls)), "fails without a fault"
        results = pool.map(lambda case: passes_tests(*case), cases.values())
        survivors = [name for name, passed in zip(cases, results, strict=True) if passed]
    assert not survivors, f"the tests miss these faults: {survivors}"
    print(f"The tests catch all {len(cases)} faults")


def inline_decorators(source: str) -> str:
    """Rewrite `@d def f` as `def f` and `f = d(f)`, because mutmut skips decorated functions."""
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and node.decorator_list and node.end_lineno:
            if f"@{node.name}.setter" in source:
                continue
            (decorator,) = node.decorator_list
            indent = " " * node.col_offset
            lines[decorator.lineno - 1] = ""
            call = f"{node.name} = {ast.unparse(decorator)}({node.name})"
            lines[node.end_lineno - 1] += f"\n{indent}{call}"
    return "\n".join(lines)


def read_outcomes(directory: Path) -> dict[str, str]:
    """Parse lines such as `ddqn.xǁAgentǁsync__mutmut_5: survived`."""
    command = sys.executable, "-m", "mutmut", "results", "--all", "true"
    lines = subprocess.check_output(command, cwd=directory, encoding="utf-8").splitlines()
    return dict(line.strip().split(": ") for line in lines)


def run_mutmut(directory: Path, paths: list[str], overrides: dict[str, list[str]]) -> None:
    """Mutate `paths`, with `overrides` on pyproject.toml's settings. An interrupted run resumes."""
    copy_project(directory)
    for path in paths:
        (directory / path).write_text(inline_decorators(Path(path).read_text("utf-8")), "utf-8")
    settings = Path("pyproject.toml").read_text("utf-8")
    for name, value in overrides.items():
        settings = re.sub(rf"(?m)^{name} = .*", f"{name} = {json.dumps(value)}", settings)
    (directory / "pyproject.toml").write_text(settings, "utf-8")
    subprocess.run([sys.executable, "-m", "mutmut", "run"], cwd=directory, check=True)
    outcomes = read_outcomes(directory)
    others = {mutant: outcome for mutant, outcome in outcomes.items() if outcome not in OUTCOMES}
    assert not others, others
    counts = Counter(outcomes.values())
    assert counts["survived"], "equivalent mutants exist, so a test must fail without any mutant"
    row = counts.total(), *(counts[outcome] for outcome in OUTCOMES)
    study.print_table(["Mutants", "Killed", "Timed out", "Survived"], [row])


def mutmut() -> None:
    run_mutmut(Path("build", "mutants"), ["ddqn.py"], overrides={})


def lab() -> None:
    """Mutate the modules that decide a result, and run only the test files that cover them."""
    paths = [f"ddqn_lab/{module}.py" for module in " ".join(LAB_MODULES).split()]
    test_names = " ".join(LAB_MODULES.values()).split()
    overrides = {
        "source_paths": ["ddqn_lab"],
        "only_mutate": paths,
        "also_copy": ["ddqn.py", "examples", "experiments"],
        "pytest_add_cli_args_test_selection": [f"tests/test_{name}.py" for name in test_names],
    }
    run_mutmut(Path("build", "mutants-lab"), paths, overrides)


if __name__ == "__main__":
    study.main(faults, mutmut, lab)
