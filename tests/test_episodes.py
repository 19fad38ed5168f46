import math
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import (
    ActionRewardEnv,
    RandomLengthEnv,
    RandomObservationEnv,
    make_evaluator,
    make_q_function,
    make_test_config,
)
from pytest import approx
from torch import nn

import ddqn
import ddqn_lab as lab
from ddqn_lab import Score
from ddqn_lab.evaluation.episodes import Episode, compute_score
from ddqn_lab.learning.networks import NetworkMetadata
from ddqn_lab.storage.migrations import ENCODERS
from test_ddqn import SEED, SequentialDatasetEnv, StepCounterEnv, make_constant_network

NETWORK = make_constant_network(0, 1)
Q = make_q_function(0, 1)


def compute_increasing_values(t):
    """Return Q-values whose maximum is 7 + t. The greedy action is t % 2."""
    return 7 + t - torch.cat([t % 2, 1 - t % 2], dim=1)


def compute_increasing_q(observations):
    return compute_increasing_values(observations.convert_to_inputs("cpu")).numpy()


def run_episodes(evaluator, count, q=Q, stream=1, **arguments):
    return evaluator.run_episodes(q, [stream], [count], **arguments)


@pytest.mark.parametrize("eval_envs", [1, 4])
def test_evaluator_matches_the_references_episodes(eval_envs):
    def make_envs():
        endings = [(3, True, False), (1, False, True), (4, True, True), (3, 0, 1)]
        return [StepCounterEnv(*ending, get_reward=lambda t: 0.1 * t) for ending in endings]

    evaluator = make_evaluator(
        iter(make_envs()).__next__, eval_envs=eval_envs, eval_episodes=4, gamma=0.5
    )
    episodes = run_episodes(evaluator, eval_envs, compute_increasing_q)
    expected = [
        (*ddqn.run_episode(compute_increasing_values, env, gamma=0.5), env.length, False)
        for env in make_envs()[:eval_envs]
    ]
    assert np.array([episode[:5] for episode in episodes]) == approx(np.array(expected))


def test_evaluator_takes_each_instances_own_greedy_action():
    envs = [StepCounterEnv(1), StepCounterEnv(4), StepCounterEnv(2)]
    evaluator = make_evaluator(iter(envs).__next__, eval_envs=3, eval_episodes=3)
    run_episodes(evaluator, 3, compute_increasing_q)
    expected = [[0], [0, 1, 0, 1], [0, 1]]
    assert [env.actions for env in envs] == expected


@pytest.mark.parametrize("length, expected_cut", [(9, True), (2, False)])
def test_evaluator_cuts_an_unfinished_episode_at_max_steps(length, expected_cut):
    evaluator = make_evaluator(partial(StepCounterEnv, length), gamma=0.5)
    expected = Episode(2, q_predicted=1, q_actual=1.5, length=2, is_cut=expected_cut, info={})
    assert run_episodes(evaluator, 3, max_steps=2) == [expected]


def test_evaluator_makes_no_forward_pass_on_a_terminal_state():
    def compute_values(observations):
        assert len(observations) and observations.arrays[0].max() < 3
        return Q(observations)

    (episode,) = run_episodes(make_evaluator(partial(StepCounterEnv, 3)), 1, compute_values)
    assert episode.length == 3


@pytest.mark.parametrize("goal, expected_count", [(None, 1), (6, 1), (5, 4)])
def test_evaluator_stops_after_an_episode_that_is_cut_below_the_goal(
    monkeypatch, goal, expected_count
):
    monkeypatch.setattr("ddqn_lab.envs.instance.DEFAULT_MAX_EPISODE_STEPS", 5)
    evaluator = make_evaluator(partial(StepCounterEnv, 99), goal=goal)
    assert len(run_episodes(evaluator, 4)) == expected_count


@pytest.mark.parametrize(
    "make_env, settings, expected_size",
    [
        (StepCounterEnv, {}, 1),
        (StepCounterEnv, dict(eval_envs=4), 4),
        (StepCounterEnv, dict(eval_envs=4, eval_episodes=3), 3),
        (partial(gym.make, "CartPole-v1"), {}, 25),
        (None, dict(env="MountainCar-v0"), 25),
        (None, dict(env_kwargs=dict(sutton_barto_reward=True)), 25),
        (None, dict(eval_envs=1), 1),
        (None, {}, 100),
    ],
)
def test_evaluator_uses_several_instances_only_if_safe(make_env, settings, expected_size):
    evaluator = make_evaluator(make_env, **dict(eval_episodes=100) | settings)
    assert evaluator.batch.num_envs == expected_size


def test_evaluator_seeds_each_instance_once_per_call_with_its_own_seed():
    seeds = []

    class SeedRecorder(StepCounterEnv):
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    make_evaluator(SeedRecorder, eval_envs=2).run_episodes(Q, [1], counts=[1, 5])
    assert [seed is not None for seed in seeds] == [True, False, True, False, False]
    assert 2**31 > seeds[0] != seeds[2] < 2**31


def make_global_generator_env():
    return StepCounterEnv(1, get_reward=lambda t: np.random.random())


@pytest.mark.parametrize(
    "make_env", [None, partial(RandomLengthEnv, range(1, 30)), make_global_generator_env]
)
def test_stream_alone_determines_the_episodes(make_env):
    evaluator = make_evaluator(make_env)
    first, other, second = (run_episodes(evaluator, 9, stream=stream) for stream in (1, 2, 1))
    assert first == second != other


@pytest.mark.parametrize("max_episode_steps", [None, 35])
def test_native_evaluation_has_the_dynamics_of_separate_instances(max_episode_steps):
    config = make_test_config(eval_episodes=300, max_episode_steps=max_episode_steps)
    native, separate = (
        lab.evaluate(lambda observation: int(observation[2] > 0), config, make_env)
        for make_env in (None, partial(gym.make, "CartPole-v1"))
    )
    assert native.return_mean == approx(separate.return_mean, abs=6 * separate.standard_error)
    assert native.cut == 0


def test_native_evaluation_rejects_a_network_trained_on_other_spaces():
    network = lab.train(lab.Config(env="MountainCar-v0", steps=1, eval_episodes=1)).network
    with pytest.raises(lab.InputError, match="trained on the observation shape"):
        lab.evaluate(network, lab.Config(env="CartPole-v1"))


def test_compute_score_averages_the_episodes():
    episodes = [
        Episode(0, 1, 2, 9, False, {"a": 1}),
        Episode(0, 1, 2, 9, True, {"a": 0, "b": 4}),
        Episode(6, 4, 8, 9, True, {}),
    ]
    expected = Score(2, 8**0.5, 2, 4, 3, cut=2, returns=(0, 0, 6), info={"a": 0.5, "b": 4})
    assert compute_score(episodes) == expected


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "Blackjack-v1"])
def test_evaluate_scores_a_function_on_the_episodes_of_a_network(env):
    config = make_test_config(env=env, eval_episodes=5, max_episode_steps=50)
    result = lab.train(config)
    score = lab.evaluate(lab.policy(result.network, gym.make(env)), config)
    assert score.returns == result.score.returns
    assert math.isnan(score.q_predicted)


def test_evaluate_gives_a_function_the_unconverted_observation():
    observations = []
    make_env = partial(RandomObservationEnv, Dict(time=Box(2**40 + 1, 2**40 + 1, (), np.int64)))
    lab.evaluate(lambda item: observations.append(item) or 0, make_test_config(), make_env)
    assert observations[0] == {"time": 2**40 + 1}


@pytest.mark.parametrize("action", [2, None, 0.5, (0, 1, 1)])
def test_evaluate_rejects_an_action_outside_the_space(action):
    with pytest.raises(lab.InputError, match="must return an action in Discrete"):
        lab.evaluate(lambda _: action, make_test_config(), StepCounterEnv)


def test_compute_score_rejects_a_non_finite_return():
    with pytest.raises(lab.DivergenceError, match="returns must be finite"):
        compute_score([Episode(math.nan, 0, 0, 1, False, {})])


def test_score_standard_error_falls_with_the_root_of_the_episodes():
    assert Score(return_std=6, episodes=10).standard_error == 2


@pytest.mark.parametrize(
    "score, expected",
    [
        (Score(1.25, 0.25, episodes=3), "return 1.25 +/- 0.25 on 3 episodes"),
        (Score(0, 0, episodes=3), "return 0.00 +/- 0.00 on 3 episodes"),
        (Score(-0.00125, 0.00025, episodes=3), "return -0.00125 +/- 0.00025 on 3 episodes"),
        (
            Score(0.5, 0, episodes=1, cut=1),
            "return 0.50 +/- 0.00 on 1 episodes, 1 cut as endless "
            "(set `max_episode_steps=1000`, or another limit)",
        ),
    ],
)
def test_score_prints_its_leading_digits(score, expected):
    assert str(score) == expected


def test_evaluate_does_not_favor_short_episodes():
    lengths = [1, 1, 1, 33]
    config = make_test_config(eval_episodes=2000, eval_envs=25)
    score = lab.evaluate(NETWORK, config, partial(RandomLengthEnv, lengths))
    assert score.return_mean == approx(np.mean(lengths), abs=1.3)


def test_evaluate_scores_consecutive_episodes_of_a_dataset_that_a_seed_rewinds():
    rewards = [10] + [0] * 99
    config = make_test_config(eval_episodes=100)
    score = lab.evaluate(NETWORK, config, partial(SequentialDatasetEnv, rewards))
    assert score.return_mean == np.mean(rewards)


class LateDifferenceEnv(StepCounterEnv):
    """Episodes differ only in their 25th step, which pays 10 in the first 20 of each 100."""

    def __init__(self):
        super().__init__(length=25, get_reward=lambda t: 10 * (t == 25 and self.day % 100 < 20))
        self.day = -1

    def reset(self, seed=None, options=None):
        self.day += 1
        observation, info = super().reset(seed=seed)
        return observation + self.np_random.random(), info


class CurriculumEnv(StepCounterEnv):
    """Pays 10 for an instance's first 20 episodes, and 5 after that."""

    def __init__(self):
        episodes = count()
        super().__init__(length=1, get_reward=lambda t: 10 if next(episodes) < 20 else 5)


@pytest.mark.parametrize("make_env, true_mean", [(LateDifferenceEnv, 2), (CurriculumEnv, 6)])
def test_final_score_is_that_of_consecutive_episodes_in_a_new_instance(make_env, true_mean):
    result = lab.train(make_test_config(goal=9, eval_episodes=100, eval_every=20), make_env)
    assert result.score.return_mean == true_mean


def test_evaluate_seed_changes_the_episodes():
    make_env = partial(ActionRewardEnv, [0, 0], noise_std=1)
    first = lab.evaluate(NETWORK, make_test_config(seed=SEED), make_env)
    assert lab.evaluate(NETWORK, make_test_config(seed=SEED + 1), make_env) != first


@pytest.mark.parametrize("make_env", [None, CurriculumEnv])
def test_evaluate_repeats_the_final_score_of_a_loaded_model(make_env):
    result = lab.train(make_test_config(eval_every=20, eval_episodes=30), make_env, out="run")
    assert lab.evaluate(*lab.load("run", make_env), make_env) == result.score


@pytest.mark.parametrize("wrap", [lambda network: network, nn.Sequential])
@pytest.mark.parametrize("env_id", ["", lab.Config.env])
def test_evaluate_requires_the_factory_that_a_network_was_trained_on(wrap, env_id):
    make_env = partial(RandomObservationEnv, Box(0, 1, (4,)))
    network = lab.train(make_test_config(steps=1), make_env).network
    with pytest.raises(lab.InputError, match="trained on a factory"):
        lab.evaluate(wrap(network), make_test_config(env=env_id))


def test_evaluate_accepts_a_named_id_for_a_network_trained_on_a_factory():
    network = lab.train(
        make_test_config(steps=1), partial(RandomObservationEnv, Box(0, 1, (8,)), Discrete(10))
    ).network
    assert lab.evaluate(network, make_test_config(env="noise:Noise-v0")).episodes == 2


def test_evaluate_uses_evaluation_mode():
    network = nn.Sequential(make_constant_network(0, 1), nn.Dropout(0.9)).train()
    assert lab.evaluate(network, make_test_config(), StepCounterEnv).q_predicted == 1


def test_policy_uses_evaluation_mode():
    network = make_constant_network(0, 1).train()
    lab.policy(network, StepCounterEnv())
    assert not network.training


@pytest.mark.parametrize("bias, expected_action", [(2, 0), (0.5, -1)])
def test_policy_scales_images_and_shifts_actions_as_training_does(bias, expected_action):
    env = RandomObservationEnv(Box(0, 255, (1,), np.uint8), Discrete(2, start=-1))
    network = make_constant_network(0, bias)
    network.weight.data[0] = 1  # the first action's value is the input
    assert lab.policy(network, env)(np.uint8([255])) == expected_action


def test_policy_reads_spaces_that_a_later_reset_changes():
    env = StepCounterEnv()
    select_action = lab.policy(make_constant_network(0, 0, 1), env)
    env.action_space = Discrete(3)
    assert select_action([0]) == 2


def test_policy_sends_inputs_to_the_networks_device():
    devices = []
    network = nn.Linear(1, 2, device="meta")
    network.forward = lambda inputs: devices.append(inputs.device.type) or torch.zeros(1, 2)
    lab.policy(network, StepCounterEnv())([0])
    assert devices == ["meta"]


@pytest.mark.parametrize("call", ["evaluate", "policy"])
def test_evaluation_uses_the_networks_preprocessing_version(call):
    space = Dict(image=Box(255, 255, (1,), np.uint8), speed=Box(0, 1))
    make_env = partial(RandomObservationEnv, space)
    network = nn.Linear(2, 2)
    network.ddqn_metadata = NetworkMetadata(encoder_class=ENCODERS[2])
    pixels = set()
    network.register_forward_pre_hook(lambda _, inputs: pixels.add(inputs[0][0, 0].item()))
    if call == "evaluate":
        lab.evaluate(network, make_test_config(), make_env)
    else:
        lab.policy(network, make_env())(space.sample())
    assert pixels == {255}
