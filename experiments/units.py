"""Normalization: CartPole in other units, two custom tasks, and a large penalty."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import gymnasium as gym
import heat_pump
import large_penalty
import numpy as np
import shop
import study
from study import Result, create_process_pool, format_median_and_range, make_fast_config

import ddqn_lab as lab
from ddqn_lab.runtime import configure_torch

SEEDS = range(5)
TRANSFORMS: dict[str, dict[str, Any]] = {
    "As registered": {},
    "Reward × 1,000": dict(reward_scale=1000),
    "Reward × 0.001": dict(reward_scale=0.001),
    "Inputs × 10,000, 1, 0.001 and 100": dict(input_scale=[10_000, 1, 0.001, 100]),
    "Inputs + 273.15": dict(offset=273.15),
    "Inputs + 10": dict(offset=10),
    "An angle of −9999 in 1 of 14,400 observations": dict(outlier_rate=1 / 14_400),
}
SHOP_CONFIG = make_fast_config(env="Shop-v0", steps=50_000, eval_envs=25)
HEAT_PUMP_CONFIG = make_fast_config(env="HeatPump-v0", steps=20_000, eval_envs=25)


def make_cartpole(
    input_scale: Any = 1, offset: float = 0, outlier_rate: float = 0, reward_scale: float = 1
) -> Any:
    env: Any = gym.make("CartPole-v1")

    def transform(observation: Any) -> Any:
        observation = observation * input_scale + offset
        if outlier_rate and env.np_random.random() < outlier_rate:
            observation[2] = -9999
        return observation

    env = gym.wrappers.TransformReward(env, lambda reward: reward_scale * float(reward))
    return gym.wrappers.TransformObservation(env, transform, gym.spaces.Box(-np.inf, np.inf, (4,)))


def train_to_goal(config: lab.Config, make_env: Any, seed: int) -> Result:
    result = lab.train(replace(config, seed=seed), make_env)
    return dict(solved=result.solved, steps=result.steps)


def measure_steps_to_goal(config: lab.Config, make_env: Any) -> str:
    with create_process_pool() as pool:
        runs = list(pool.map(partial(train_to_goal, config, make_env), SEEDS))
    return f"{study.format_median_steps(runs)} ({study.format_solved_count(runs)})"


def cartpole() -> None:
    rows = []
    for name, transform in TRANSFORMS.items():
        goal = 475 * transform.get("reward_scale", 1)
        config = make_fast_config(goal=goal, steps=130_000, eval_envs=25)
        configs = config, replace(config, auto_scale=False)
        make_env = partial(make_cartpole, **transform)
        rows.append([name, *(measure_steps_to_goal(item, make_env) for item in configs)])
    study.publish_table("units", ["CartPole-v1", "`--preset fast`", "`--no-auto-scale`"], rows)


def penalty() -> None:
    config = make_fast_config(goal=large_penalty.OPTIMAL_RETURN, steps=130_000)
    rows = [
        [f"{size:,}", measure_steps_to_goal(config, partial(large_penalty.make_grid_env, size))]
        for size in (1, 100, 10_000)
    ]
    study.publish_table("penalty", ["Penalty", "`--preset fast`"], rows)


def score_policy(config: lab.Config, policy: Any, seed: int = 1000, episodes: int = 1000) -> float:
    return lab.evaluate(policy, replace(config, seed=seed, eval_episodes=episodes)).return_mean


def score_ddqn(config: lab.Config, seed: int) -> float:
    return score_policy(config, lab.train(replace(config, seed=seed)).network)


def score_sb3(config: lab.Config, seed: int) -> float:
    """Use its defaults, as it has no tuned settings here, and its best of as many evaluations."""
    import peers  # only this part needs Stable-Baselines3

    with configure_torch(config):
        model, _ = peers.build_sb3(config.env, seed=seed)
        network = model.q_net.q_net
        weights_by_return = {}

        def save_weights(*_: object) -> bool:
            if model.num_timesteps % config.eval_every == 0:
                mean_return = score_policy(config, network, seed, episodes=100)
                weights_by_return[mean_return] = deepcopy(network.state_dict())
            return True

        model.learn(config.steps, callback=save_weights)
        network.load_state_dict(weights_by_return[max(weights_by_return)])
        return score_policy(config, network)


def select_order(point: int, level: int, observation: np.ndarray) -> int:
    """When stock and orders in transit total less than `point`, order up to about `level`."""
    position = observation.sum()
    shortfall = level - position if position < point else 0
    return int(abs(shortfall - np.array(shop.ORDER_SIZES)).argmin())


def select_heating_rate(observation: np.ndarray) -> int:
    """Select the action whose expected next temperature is nearest to the setpoint."""
    indoor, outdoor = observation
    expected = indoor - heat_pump.LOSS_RATE * (indoor - outdoor) + np.array(heat_pump.HEATING_RATES)
    return int(abs(expected - heat_pump.SETPOINT).argmin())


def score_seeds(score_seed: Callable[[int], float], unit: float = 1) -> str:
    with create_process_pool() as pool:
        return format_median_and_range(score / unit for score in pool.map(score_seed, SEEDS))


def temperature() -> None:
    config = HEAT_PUMP_CONFIG
    row = [
        f"{score_policy(config, select_heating_rate):.1f}",
        score_seeds(partial(score_ddqn, config)),
        score_seeds(partial(score_ddqn, replace(config, auto_scale=False))),
    ]
    header = ["A thermostat", "`--preset fast`", "`--no-auto-scale`"]
    study.publish_table("temperature", header, [row])


def inventory() -> None:
    grid = product(range(200, 600, 50), range(500, 1000, 50))
    rules = (partial(select_order, point, level) for point, level in grid)
    best_rule = max(rules, key=lambda rule: score_policy(SHOP_CONFIG, rule, seed=0, episodes=200))
    point, level = best_rule.args
    rule_profit = f"{score_policy(SHOP_CONFIG, best_rule) / 1000:.1f}"
    scorers = {
        "`examples/shop.py`": partial(score_ddqn, SHOP_CONFIG),
        "With `--no-auto-scale`": partial(score_ddqn, replace(SHOP_CONFIG, auto_scale=False)),
        "Stable-Baselines3's DQN, with its defaults": partial(score_sb3, SHOP_CONFIG),
    }
    rows = [[f"The best reorder rule: below {point}, order up to {level}", rule_profit]]
    rows += [[name, score_seeds(scorer, unit=1000)] for name, scorer in scorers.items()]
    study.publish_table("shop", ["Policy", "Profit in 60 days, $1,000"], rows)


if __name__ == "__main__":
    study.main(cartpole, penalty, temperature, inventory)
