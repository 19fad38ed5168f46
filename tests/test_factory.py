import math
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Discrete
from helpers import (
    InstanceRecorder,
    RandomObservationEnv,
    assert_rejected_before_writing,
    make_test_config,
)

import ddqn_lab as lab
from ddqn_lab.envs import instance
from ddqn_lab.envs.factory import EnvFactory, get_goal, is_gymnasium_task
from ddqn_lab.envs.instance import EnvInstance
from test_ddqn import StepCounterEnv, make_constant_network, register_env

make_car = partial(gym.make, "MountainCar-v0")


def score_constant_policy(make_env, **settings):
    return lab.evaluate(make_constant_network(0, 1), make_test_config(**settings), make_env)


# An instance


def test_instance_numbers_actions_from_zero_and_keeps_their_dtype():
    space = Discrete(3, start=-1, dtype=np.int32)
    env = EnvInstance(RandomObservationEnv(Discrete(4), space))
    env.reset()
    env.step(0)
    assert repr(env.env.unwrapped.actions) == repr([np.int32(-1)])


def test_instance_reads_the_spaces_after_the_first_reset():
    class ReconfiguredEnv(StepCounterEnv):
        def reset(self, seed=None, options=None):
            self.action_space = Discrete(9)
            return super().reset(seed=seed)

    make_env = InstanceRecorder(ReconfiguredEnv)
    lab.train(make_test_config(steps=200), make_env)
    assert set(make_env[0].actions) == set(range(9))


@pytest.mark.parametrize(
    "own_limit, max_episode_steps, expected_length, expected_cut",
    [(None, None, 50, 1), (51, None, 51, 0), (None, 7, 7, 0), (9, 7, 7, 0), (7, 7, 7, 0)],
)
def test_instance_ends_an_episode_at_its_limit_or_cuts_it(
    monkeypatch, own_limit, max_episode_steps, expected_length, expected_cut
):
    monkeypatch.setattr(instance, "DEFAULT_MAX_EPISODE_STEPS", 50)
    env = wrappers.TimeLimit(StepCounterEnv(99), own_limit) if own_limit else StepCounterEnv(99)
    score = score_constant_policy(lambda: env, max_episode_steps=max_episode_steps, eval_episodes=1)
    assert score == score._replace(return_mean=expected_length, cut=expected_cut)


def test_instance_leaves_an_inner_time_limit_to_the_environment():
    class TwoStepWrapper(gym.Wrapper):
        is_first_half = False

        def step(self, action):
            self.is_first_half = not self.is_first_half
            if self.is_first_half:
                return self.unwrapped.observation, 0, False, False, {}
            return self.env.step(action)

    inner_limit = 10
    env = TwoStepWrapper(wrappers.TimeLimit(StepCounterEnv(99), inner_limit))
    assert score_constant_policy(lambda: env).return_mean == inner_limit


def test_instance_raises_the_limit_of_a_registered_environment():
    config = make_test_config(env=register_env(partial(StepCounterEnv, 999)), max_episode_steps=600)
    assert lab.evaluate(make_constant_network(0, 1), config).return_mean == 600


def test_instance_rejects_a_limit_above_the_factorys_own():
    assert_rejected_before_writing("=600 exceeds .* 200", make_car, max_episode_steps=600)


# The factory


def test_factory_gives_each_instance_its_own_env_kwargs():
    env_id = register_env(lambda bins: StepCounterEnv(length=bins.pop()))
    factory = EnvFactory(make_test_config(env=env_id, env_kwargs={"bins": [1, 2]}), None)
    assert (
        factory.create_instance().env.unwrapped.length
        == factory.create_instance().env.unwrapped.length
    )


class SharedConnectionEnv(StepCounterEnv):
    """`close` frees a connection that all instances use."""

    def __init__(self, closed_instances):
        super().__init__()
        self.closed_instances = closed_instances

    def step(self, action):
        assert not self.closed_instances
        return super().step(action)

    def close(self):
        self.closed_instances.append(self)


def test_factory_closes_every_instance_but_only_after_the_run():
    closed_instances = []

    def make_failing_test_env():  # each confirmation passes, and each final score then fails
        env = SharedConnectionEnv(closed_instances)
        env.length = 5 if len(make_env) < 2 else 1
        return env

    make_env = InstanceRecorder(make_failing_test_env)
    lab.train(make_test_config(goal=5, steps=900, warmup=999, eval_every=300), make_env)
    assert set(closed_instances) == set(make_env)


@pytest.mark.parametrize(
    "make_env, message",
    [
        (StepCounterEnv(), "must be a function"),
        (lambda env=StepCounterEnv(): env, "new instance per call"),  # noqa: B008
        (partial(gym.make_vec, "CartPole-v1", 2), "one gymnasium.Env"),
        (partial(gym.make, "Pendulum-v1"), "Discrete actions, got Box"),
        (lambda: wrappers.NormalizeObservation(StepCounterEnv()), "NormalizeObservation"),
        (lambda: wrappers.TimeLimit(wrappers.NormalizeReward(make_car()), 9), "NormalizeReward"),
    ],
)
def test_factory_rejects_an_unusable_make_env(make_env, message):
    assert_rejected_before_writing(message, make_env)


def test_factory_accepts_frozen_running_statistics():
    env = wrappers.NormalizeObservation(StepCounterEnv())
    env.update_running_mean = False
    assert score_constant_policy(lambda: env).return_mean == env.unwrapped.length


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(env="CartPol-v1"), "Did you mean: `CartPole`"),
        (dict(env="LunarLander-v2"), "LunarLander-v3"),
        (dict(env="Ant-v2"), "cannot make env=Ant-v2"),
        (dict(env="nowhere:Maze-v0"), "No module named 'nowhere'"),
        (dict(env=".:x"), "absolute module"),
        (dict(num_envs=10**6, buffer_size=None), "num_envs must be at most 10000"),
        (dict(hidden=[10**9]), "hidden=.* beyond memory"),
        (dict(hidden=[10**30]), "hidden=.* beyond memory"),
        (dict(env="a:b:c"), "module:Id"),
        (dict(env="Elsewhere/Pong-v5"), "module:Id"),
        (dict(env_kwargs=dict(color="red")), "color"),
        (dict(env="noise:Noise-v0", env_kwargs=dict(color="red")), "color"),
        (dict(env="FrozenLake-v1", env_kwargs=dict(map_name="9x9")), "9x9"),
    ],
)
def test_make_registered_env_explains_a_bad_id_or_argument(settings, message):
    assert_rejected_before_writing(message, None, **settings)


@pytest.mark.parametrize(
    "source, expected_type",
    [
        ("import nowhere", ModuleNotFoundError),
        ("int('x')", ValueError),
        ("import gymnasium; gymnasium.register('Maze-v0', lambda: len(0))", TypeError),
    ],
)
def test_make_registered_env_keeps_an_error_in_user_code(monkeypatch, source, expected_type):
    Path("broken.py").write_text(source, "utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(expected_type) as error:
        lab.train(make_test_config(env="broken:Maze-v0"))
    sys.modules.pop("broken", None)
    assert error.type is expected_type


@pytest.fixture
def make_recorded_env(monkeypatch):
    """Return a factory of CartPole with RecordVideo, whose `video_names` are those it started."""
    monkeypatch.setitem(sys.modules, "moviepy", sys)

    class NameRecorder(wrappers.RecordVideo):
        def start_recording(self, video_name):
            make_env.video_names.append(video_name)

    def make_env():
        env = gym.make("CartPole-v1", render_mode="rgb_array")
        return NameRecorder(env, "videos", episode_trigger=lambda episode: True)

    make_env.video_names = []
    return make_env


def test_factory_gives_each_recorded_episode_its_own_file(make_recorded_env):
    lab.train(make_test_config(), make_recorded_env)
    assert len(set(make_recorded_env.video_names)) == len(make_recorded_env.video_names)


def test_evaluate_records_only_the_scored_episodes(make_recorded_env):
    network = lab.train(make_test_config(steps=1), out="run").network
    lab.load("run", make_recorded_env)
    lab.evaluate(network, make_test_config(eval_episodes=3), make_recorded_env)
    expected_suffixes = ["-episode-0", "-episode-1", "-episode-2"]
    assert [name[-10:] for name in make_recorded_env.video_names] == expected_suffixes


# Which task it is


def make_custom_limit_car():
    return wrappers.TimeLimit(make_car(), 100)


@pytest.mark.parametrize(
    "settings, make_env, expected_goal",
    [
        (dict(env="MountainCar-v0"), None, -110),
        (dict(env="MountainCar-v0", max_episode_steps=200), None, -110),
        (dict(env="MountainCar-v0", max_episode_steps=100), None, math.inf),
        (dict(env="MountainCar-v0", max_episode_steps=100, goal=-90), None, -90),
        (dict(env="MountainCar-v0", env_kwargs=dict(goal_velocity=0.1)), None, math.inf),
        (dict(env="FrozenLake-v1", env_kwargs=dict(map_name="4x4")), None, 0.7),
        (dict(env="Blackjack-v1"), None, math.inf),
        ({}, make_car, -110),
        ({}, lambda: make_car(render_mode="rgb_array"), -110),
        (
            {},
            lambda: wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(make_car())),
            -110,
        ),
        ({}, lambda: make_car(max_episode_steps=100), math.inf),
        ({}, make_custom_limit_car, math.inf),
        ({}, lambda: make_car().unwrapped, math.inf),
        ({}, lambda: wrappers.ClipReward(make_car(), -0.1, 0), math.inf),
        ({}, StepCounterEnv, math.inf),
        ({}, lambda: gym.make(replace(gym.spec("MountainCar-v0"), id="Unlisted-v0")), math.inf),
    ],
)
def test_reward_threshold_applies_only_to_the_task_as_registered(settings, make_env, expected_goal):
    factory = EnvFactory(make_test_config(**settings), make_env)
    assert get_goal(factory, factory.create_instance()) == expected_goal


@pytest.mark.parametrize(
    "make_env, expected",
    [
        (make_car, True),
        (lambda: wrappers.FlattenObservation(gym.make("FrozenLake-v1")), True),
        (lambda: make_car(render_mode="rgb_array"), False),
        (lambda: gym.Wrapper(make_car()), False),
        (lambda: gym.make("CliffWalking-v1"), False),  # it has no time limit
        (lambda: wrappers.TimeLimit(StepCounterEnv(), 9), False),
    ],
)
def test_is_gymnasium_task_accepts_only_known_code(make_env, expected):
    assert is_gymnasium_task(EnvInstance(make_env())) == expected
