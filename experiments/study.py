"""Code shared by the studies: running many configs, and writing a table into docs/results.md."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import ddqn_lab as lab

TASKS = "CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3"
RESULTS_PAGE = Path("docs", "results.md")
type Result = dict[str, Any]  # the content of a result.json, and its "directory"


def main(*parts: Callable[[], None]) -> None:
    """Run the parts of a study that the command line names, or all. `make` passes ONLY to it."""
    parts_by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", choices=parts_by_name)
    for name in parser.parse_args().parts or parts_by_name:
        parts_by_name[name]()


def make_fast_config(**settings: Any) -> lab.Config:
    return lab.Config(**lab.PRESETS["fast"] | settings)


def clear_directory(study: str) -> Path:
    """Delete a study's earlier runs, and return the path of its directory."""
    directory = Path("build", study)
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def read_result(directory: Path) -> Result:
    return {**json.loads((directory / "result.json").read_bytes()), "directory": directory}


def load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """Cache a measurement in `path`, so that an interrupted study can resume."""
    if not path.exists():
        text = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".tmp").write_text(text, "utf-8")
        path.with_suffix(".tmp").replace(path)
    return json.loads(path.read_bytes())


def train_in_directory(directory: Path, settings: dict[str, Any]) -> Result:
    lab.train(lab.Config(**settings, checkpoint_seconds=0), out=directory)
    return read_result(directory)


def create_process_pool(worker_count: int = 2) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(worker_count, get_context("spawn"))


def run_sweep(
    directory: Path, groups: Mapping[Any, dict[str, Any]], seeds: Iterable[int]
) -> dict[Any, list[Result]]:
    """Train each group's settings on every seed, two runs at a time."""
    futures: dict[Any, list[Any]] = {name: [] for name in groups}
    with create_process_pool() as pool:
        for index, (name, settings) in enumerate(groups.items()):
            for seed in seeds:
                arguments = directory / f"{index}-{seed}", settings | {"seed": seed}
                futures[name].append(pool.submit(train_in_directory, *arguments))
        return {name: [future.result() for future in group] for name, group in futures.items()}


def run_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with create_process_pool(1) as pool:
        return pool.submit(function, *arguments).result()


def run_with_cpu_affinity(function: Callable[..., Any], agent: str, config: lab.Config) -> Any:
    """Time `agent` in a new process, on `config.threads` cores. Needs Linux."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[: config.threads])  # JAX uses every available core
    result = run_in_new_process(function, agent, config)
    os.sched_setaffinity(0, cores)
    print(agent, config.env, config.seed, config.threads, result, flush=True)
    return result


def run_script(script: str, out: Path, *flags: object) -> Result:
    arguments = [script, "--out", out, *flags]
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return read_result(out)


def compute_median(results: Sequence[Result], key: str) -> float:
    return float(statistics.median(result[key] for result in results))


def format_median_and_range(values: Iterable[float], digits: int = 1) -> str:
    ordered = sorted(values)
    spec = f"z.{digits}f"  # z drops the sign of -0.0
    return f"{statistics.median(ordered):{spec}} ({ordered[0]:{spec}} to {ordered[-1]:{spec}})"


def format_median_steps(results: Sequence[Result]) -> str:
    return f"{compute_median(results, 'steps'):,.0f}"


def format_solved_count(results: Sequence[Result]) -> str:
    return f"{sum(result['solved'] for result in results)}/{len(results)}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Print a Markdown table, and return it."""
    lines = [header, ["---"] * len(header), *rows]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(table, flush=True)
    return table


def publish_table(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Replace the table that follows the line <!-- name --> in the results page."""
    table = print_table(header, rows)
    marker = f"<!-- {name} -->\n"
    before, after = RESULTS_PAGE.read_text("utf-8").split(marker)
    RESULTS_PAGE.write_text(before + marker + table + re.sub(r"\A(\|.*\n)*", "", after), "utf-8")
