"""The fast preset on other seeds, physics and tasks, and its rate of false "Solved"."""

import math
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import study
from study import (
    TASKS,
    Result,
    clear_directory,
    create_process_pool,
    format_solved_count,
    make_fast_config,
    publish_table,
    run_sweep,
)

import ddqn_lab as lab

# task: (goal, changes to the environment's attributes)
VARIANTS: dict[str, tuple[float, dict[str, Any]]] = {
    "CartPole-v1": (475, dict(length=1.0, masspole=0.3, total_mass=1.3, polemass_length=0.3)),
    "Acrobot-v1": (-100, dict(LINK_MASS_2=0.8, LINK_COM_POS_1=0.6)),
    # Both forces grow by a fifth, so time shrinks by its root, and the goal of -110 with it.
    "MountainCar-v0": (-100, dict(force=0.0012, gravity=0.003)),
    "LunarLander-v3": (200, dict(gravity=-11.5)),
}
CARDS = [*range(1, 10), 10, 10, 10, 10]  # Blackjack's infinite deck


# Other seeds, with the weights that a run stops on scored on 2,000 new episodes


def estimate_true_score(directory: Path) -> lab.Score:
    network, config = lab.load(directory, eval_episodes=2000)
    config.seed += 1000
    return lab.evaluate(network, config)


def compute_selection_bias(runs: list[Result], true_scores: list[lab.Score]) -> float:
    """Return the runs' scores minus the true means, in standard errors of one score."""
    reported_mean = fmean(run["return_mean"] for run in runs)
    true_mean = fmean(score.return_mean for score in true_scores)
    variance = fmean(score.return_std**2 for score in true_scores)
    return (reported_mean - true_mean) / math.sqrt(variance / lab.Config.eval_episodes)


def verdicts() -> None:
    groups = {task: lab.PRESETS["fast"] | dict(env=task) for task in (*TASKS, "FrozenLake-v1")}
    rows = []
    for task, runs in run_sweep(clear_directory("verdicts"), groups, range(20)).items():
        solved_runs = [run for run in runs if run["solved"]]
        with create_process_pool() as pool:
            true_scores = list(
                pool.map(estimate_true_score, [run["directory"] for run in solved_runs])
            )
        goal = gym.spec(task).reward_threshold or 0
        means = [true_score.return_mean for true_score in true_scores]
        row = [task, f"{goal:g}", format_solved_count(runs), sum(mean < goal for mean in means)]
        row += [f"{min(means):.4g}", f"{compute_selection_bias(solved_runs, true_scores):+z.1f}"]
        rows.append([*row, study.format_median_steps(runs)])
    header = ["Task", "Goal", "Solved", "True mean below goal", "Lowest true mean"]
    publish_table("verdicts", [*header, "Selection bias", "Median steps"], rows)


# Other physics


def make_variant(task: str) -> gym.Env[Any, Any]:
    env = gym.make(task)
    _, changes = VARIANTS[task]
    for name, value in changes.items():
        assert hasattr(env.unwrapped, name)
        setattr(env.unwrapped, name, value)
    return env


def run_variant(task: str, seed: int) -> Result:
    goal, _ = VARIANTS[task]
    result = lab.train(make_fast_config(seed=seed, goal=goal), partial(make_variant, task))
    return dict(solved=result.solved, steps=result.steps)


def variants() -> None:
    rows = []
    with create_process_pool() as pool:
        for task, (goal, changes) in VARIANTS.items():
            runs = list(pool.map(partial(run_variant, task), range(10)))
            physics = ", ".join(f"`{name}` {value}" for name, value in changes.items())
            rows.append(
                [task, physics, goal, format_solved_count(runs), study.format_median_steps(runs)]
            )
    publish_table("variants", ["Task", "Changed", "Goal", "Solved", "Median steps"], rows)


# Other tasks, compared with the optimal policy


def compute_optimal_return(task: str) -> float:
    """Value iteration, undiscounted, over the environment's own table and time limit."""
    env: Any = gym.make(task)
    table = env.unwrapped.P  # by state and action: (probability, next state, reward, terminated)
    values = np.zeros(env.observation_space.n)

    def get_action_value(outcomes: list[tuple[float, int, float, bool]]) -> Any:
        return sum(
            probability * (reward + (0 if terminated else values[next_state]))
            for probability, next_state, reward, terminated in outcomes
        )

    for _ in range(env.spec.max_episode_steps or 1000):
        values[:] = [max(map(get_action_value, table[state].values())) for state in sorted(table)]
    return float(values @ env.unwrapped.initial_state_distrib)


def compute_optimal_blackjack_return() -> float:
    """Exact, under Blackjack-v1's rules: a natural wins unless the dealer has one too."""

    def get_total(hard_total: int, has_ace: bool) -> int:
        return hard_total + 10 * (has_ace and hard_total <= 11)

    def draw_card(hard_total: int, has_ace: bool) -> list[tuple[int, bool]]:
        return [(hard_total + card, has_ace or card == 1) for card in CARDS]

    @cache
    def get_stick_value(player_total: int, hard_total: int, has_ace: bool) -> float:
        dealer_total = get_total(hard_total, has_ace)
        if dealer_total < 17:  # the dealer draws
            hands = draw_card(hard_total, has_ace)
            return fmean(get_stick_value(player_total, *hand) for hand in hands)
        return 1 if dealer_total > 21 else float(np.sign(player_total - dealer_total))

    @cache
    def get_state_value(hard_total: int, has_ace: bool, dealer_card: int) -> float:
        if hard_total > 21:
            return -1
        hands = draw_card(hard_total, has_ace)
        hit_value = fmean(get_state_value(*hand, dealer_card) for hand in hands)
        stick_value = get_stick_value(get_total(hard_total, has_ace), dealer_card, dealer_card == 1)
        return max(hit_value, stick_value)

    def get_deal_value(first: int, second: int, dealer_card: int) -> float:
        if {first, second} == {1, 10}:
            return fmean({dealer_card, hidden_card} != {1, 10} for hidden_card in CARDS)
        return get_state_value(first + second, 1 in (first, second), dealer_card)

    return fmean(get_deal_value(*cards) for cards in product(CARDS, repeat=3))


def tabular() -> None:
    episodes = {
        "FrozenLake-v1": 5000,
        "Taxi-v4": 5000,
        "CliffWalking-v1": 1,
        "Blackjack-v1": 50_000,
    }
    groups = {task: lab.PRESETS["fast"] | dict(env=task) for task in episodes}
    groups["CliffWalking-v1"]["goal"] = -13  # it has no threshold, and this is its optimum
    rows = []
    for task, runs in run_sweep(clear_directory("tabular"), groups, range(3)).items():
        models = [lab.load(run["directory"], eval_episodes=episodes[task]) for run in runs]
        returns = ", ".join(f"{lab.evaluate(*model).return_mean:.3g}" for model in models)
        best = (
            compute_optimal_blackjack_return()
            if task == "Blackjack-v1"
            else compute_optimal_return(task)
        )
        steps = study.format_median_steps(runs)
        rows.append([task, returns, f"{best:.3g}", f"{episodes[task]:,}", steps])
    header = ["Task", "Return, by seed", "Optimal", "Episodes scored", "Steps"]
    publish_table("tabular", header, rows)


if __name__ == "__main__":
    study.main(verdicts, variants, tabular)
