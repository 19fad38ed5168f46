"""The Atari and MinAtar examples, compared with the published DQN.

Finished runs are skipped.
"""

import shutil
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import peers
import study
from atari_envs import ENV_IDS
from atari_networks import build_conv_net
from games import ConvNet
from PIL import Image
from pixels import RandomActionWrapper
from study import Result, create_process_pool, load_or_compute, publish_table, run_script

import ddqn_lab as lab
from ddqn_lab.plot import draw_curve
from ddqn_lab.report import read_run

# Mnih and others (2015), Extended Data Table 2. No hyperparameter was tuned on Breakout.
ATARI_SCORES = dict(Pong=18.9, Boxing=71.8, Freeway=30.3, Breakout=401.2)
# Read off the learning curves of Young and Tian (2019): DQN at ε = 0.1 after 5 million frames.
MINATAR_SCORES = dict(Breakout=10, Asterix=17, Freeway=50, SpaceInvaders=44, Seaquest=20)
SEEDS = 5, 6, 7  # the hyperparameters were tuned on other seeds
type Scorer = Callable[[Path, int], float]  # from a run's directory, and a seed for new episodes


def train_game(example: str, score: Scorer, game: str, seed: int) -> Result:
    directory = Path("build", example, f"{game}-{seed}")

    def measure() -> Result:
        shutil.rmtree(directory, ignore_errors=True)
        start = time.perf_counter()
        run_script(f"examples/{example}.py", directory, game, "--seed", seed)
        minutes = (time.perf_counter() - start) / 60
        return dict(score=score(directory, 1000 + seed), minutes=minutes)

    measurements: Result = load_or_compute(directory / "scores.json", measure)
    print(game, seed, measurements, flush=True)
    return study.read_result(directory) | measurements


def train_all(
    example: str, score: Scorer, games: Iterable[str], concurrent_runs: int
) -> dict[str, list[Result]]:
    with create_process_pool(concurrent_runs) as pool:
        futures = {
            (game, seed): pool.submit(train_game, example, score, game, seed)
            for seed in SEEDS
            for game in games
        }
        return {game: [futures[game, seed].result() for seed in SEEDS] for game in games}


def compute_mean(runs: list[Result], key: str) -> float:
    return fmean(run[key] for run in runs)


def format_scores(runs: list[Result]) -> str:
    by_seed = ", ".join(f"{run['score']:.1f}" for run in runs)
    return f"**{compute_mean(runs, 'score'):.1f}** ({by_seed})"


def format_max_minutes(runs: list[Result]) -> str:
    return f"{max(run['minutes'] for run in runs):.1f}"


# Atari


def score_atari(directory: Path, seed: int) -> float:
    network, config = lab.load(directory, make_network=build_conv_net, seed=seed, eval_episodes=30)
    return lab.evaluate(network, config).return_mean


def save_animation(directory: Path, path: str) -> None:
    """Save the first 20 seconds of a game of Pong."""
    network, _ = lab.load(directory, make_network=build_conv_net)
    with gym.make(ENV_IDS["Pong"], render_mode="rgb_array") as env:
        act = lab.policy(network, env)
        observation, _ = env.reset(seed=0)
        frames = []
        for _ in range(300):
            observation, *_ = env.step(act(observation))
            frames.append(Image.fromarray(np.asarray(env.render())))
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=70, loop=0)


def atari() -> None:
    results = train_all("atari", score_atari, ATARI_SCORES, concurrent_runs=1)
    rows = []
    figure, grid = plt.subplots(1, len(ATARI_SCORES), figsize=(13, 3.2), layout="constrained")
    for axes, (game, runs) in zip(grid, results.items(), strict=True):
        rows.append(
            [game, "ddqn", ATARI_SCORES[game], format_scores(runs), format_max_minutes(runs)]
        )
        draw_curve(
            axes,
            [read_run(run["directory"]) for run in runs],
            "train_return",
            label="training episodes",
        )
        axes.axhline(ATARI_SCORES[game], color="k", linestyle=":", label="published DQN")
        axes.set_title(game)
    grid[0].legend(frameon=False, fontsize="small")
    figure.savefig("docs/atari.png")
    save_animation(results["Pong"][0]["directory"], "docs/pong.gif")

    sb3 = load_or_compute(
        Path("build", "atari", "sb3.json"), partial(peers.train_sb3_on_pong, SEEDS[0], 30)
    )
    name = f"Stable-Baselines3, {sb3['steps']:,} steps"
    rows.append(
        ["Pong", name, ATARI_SCORES["Pong"], f"{sb3['score']:.1f}", format_max_minutes([sb3])]
    )
    publish_table("atari", ["Game", "Agent", "Published", "Score (by seed)", "Minutes"], rows)


# MinAtar


def score_minatar(directory: Path, seed: int) -> float:
    network, config = lab.load(directory, make_network=ConvNet, seed=seed)
    score = lab.evaluate(network, config, lambda: RandomActionWrapper(gym.make(config.env), 0.1))
    assert score.cut == study.read_result(directory)["cut"] == 0
    return score.return_mean


def minatar() -> None:
    results = train_all("games", score_minatar, MINATAR_SCORES, concurrent_runs=2)
    rows = []
    figure, grid = plt.subplots(1, len(MINATAR_SCORES), figsize=(15, 3.2), layout="constrained")
    for axes, (game, runs) in zip(grid, results.items(), strict=True):
        curves = [read_run(run["directory"]) for run in runs]
        ratio = f"{compute_mean(runs, 'score') / MINATAR_SCORES[game]:.2f}"
        greedy = f"{compute_mean(runs, 'return_mean'):.1f}"
        return_at_5m = fmean(dict(curve.get_series("train_return"))[5_000_000] for curve in curves)
        rows.append(
            [
                game,
                MINATAR_SCORES[game],
                format_scores(runs),
                ratio,
                greedy,
                format_max_minutes(runs),
                f"{return_at_5m:.1f}",
            ]
        )
        draw_curve(axes, curves, "return", label="greedy", color="C1")
        draw_curve(axes, curves, "train_return", label="training episodes", color="C0")
        axes.plot(5_000_000, MINATAR_SCORES[game], "k*", label="published DQN")
        axes.set(title=game, ylim=0)
    grid[0].legend(frameon=False, fontsize="small")
    figure.savefig("docs/minatar.png")
    header = ["Game", "Published", "ddqn at ε = 0.1 (by seed)", "Ratio", "Greedy", "Minutes"]
    publish_table("games", [*header, "In training at 5M"], rows)


if __name__ == "__main__":
    study.main(atari, minatar)
