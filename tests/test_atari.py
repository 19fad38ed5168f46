"""examples/atari.py: the paper's protocol, the network's layers, and a short run."""

import itertools
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import MODELS, make_terminal_batch, make_test_config, read_summary, run_collector

import ddqn_lab as lab
from ddqn_lab.envs.factory import EnvFactory
from ddqn_lab.envs.sync import SyncBatch
from ddqn_lab.training.assembly import create_agent
from test_ddqn import SEED, make_constant_network, make_rng

pytest.importorskip("ale_py", reason="needs the atari extra, whose ale-py has no wheel for 3.15")
import atari  # noqa: E402
import atari_networks  # noqa: E402

SHORT_RUN = "--steps 320 --warmup 0 --num-envs 2 --eval-episodes 1 --max-episode-steps 60 --out run"


@pytest.fixture
def printed_score(run_example, capsys):
    run_example("atari", f"'space invaders' {SHORT_RUN}")
    return capsys.readouterr().out.split(" s: ")[1].splitlines()[0]


def test_atari_trains_the_zero_initialized_bias_of_its_head(printed_score):
    network, _ = lab.load("run", make_network=atari.build_conv_net)
    assert network[-1].bias.any()


def test_atari_load_repeats_the_score(printed_score, run_example, capsys):
    run_example("atari", "--load run")
    assert capsys.readouterr().out == f"Atari/SpaceInvaders-v1: {printed_score}\n"


def test_atari_renders_a_model(printed_score, run_example, capsys):
    run_example("atari", "--load run --render --eval-episodes 1 --max-episode-steps 5")
    assert "on 1 episodes" in capsys.readouterr().out


def test_atari_lists_the_games_for_an_unknown_name(run_example, capsys):
    with pytest.raises(SystemExit):
        run_example("atari", "Pnog")
    assert "Pong, Pooyan" in capsys.readouterr().err


@pytest.mark.parametrize("game", ["Pong", "Boxing", "SpaceInvaders"])
def test_atari_game_matches_its_no_frameskip_id(game):
    env = gym.make(atari.ENV_IDS[game], epsilon=0)
    standard_env = gym.make(f"{game}NoFrameskip-v4")
    standard_env = gym.wrappers.AtariPreprocessing(standard_env, screen_size=42)
    env.reset(seed=SEED)
    standard_env.reset(seed=SEED)
    for action in make_rng().integers(standard_env.action_space.n, size=300):
        frames, *outcome, _ = env.step(action)
        expected_frame, *expected_outcome, _ = standard_env.step(action)
        assert np.array_equal(frames[-1], expected_frame)
        assert outcome == expected_outcome


def make_vector_game(game, num_envs, **kwargs):
    return gym.make_vec(atari.ENV_IDS[game], num_envs, **kwargs)


@pytest.mark.parametrize("size", [42, 84])
def test_vector_game_matches_the_game_that_is_evaluated(size):
    vector_env = make_vector_game("SpaceInvaders", 1, epsilon=0, size=size)
    observations, info = vector_env.reset(seed=SEED)
    env = gym.make(atari.ENV_IDS["SpaceInvaders"], epsilon=0, size=size)
    for seed in itertools.count():  # until both have drawn the same number of no-ops
        observation, single_info = env.reset(seed=seed)
        if single_info["episode_frame_number"] == info["episode_frame_number"][0]:
            break
    assert not observation[:3].any()
    assert not observations[0, :3].any()
    for index, action in enumerate(make_rng().integers(6, size=200)):
        observations, rewards, *_ = vector_env.step(np.array([action]))
        observation, reward, *_ = env.step(action)
        assert rewards[0] == reward  # unclipped
        assert index < 3 or np.array_equal(observations[0], observation)


def test_vector_game_executes_the_action_that_it_reports():
    noisy_env = make_vector_game("Boxing", 1, epsilon=0.5)
    exact_env = make_vector_game("Boxing", 1, epsilon=0)
    noisy_env.reset(seed=SEED)
    exact_env.reset(seed=SEED)
    for _ in range(50):
        observations, *_ = noisy_env.step(np.array([3]))
        expected, *_ = exact_env.step(np.array(noisy_env.get_attr("executed_action")))
        assert np.array_equal(observations, expected)


def test_vector_game_replaces_a_twentieth_of_the_actions():
    env = make_vector_game("Boxing", 1)
    env.reset(seed=SEED)
    actions = []
    for _ in range(500):
        env.step(np.array([3]))
        actions += env.get_attr("executed_action")
    assert np.mean(np.array(actions) != 3) == pytest.approx(0.05, abs=0.035)


def train_briefly(hyperparameters):
    """Skiing has a reward at every step, so the zero-initialized head starts to learn at once."""
    settings = dict(env=atari.ENV_IDS["Skiing"], seed=SEED, steps=60, num_envs=2, warmup=0)
    settings |= dict(batch_size=4, max_episode_steps=10, eval_episodes=1)
    return lab.train(lab.Config(**hyperparameters | settings), **atari.HOOKS).network


def test_seed_repeats_a_run_on_the_vector_game():
    first, second = (train_briefly(atari.HYPERPARAMETERS) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_gpu_hyperparameters_train_on_the_cpu():
    network = train_briefly(atari.GPU_HYPERPARAMETERS)
    assert network(torch.zeros(1, 4, 84, 84)).any()


def test_conv_net_rejects_another_frame_size():
    with pytest.raises(lab.InputError, match="size must be 42 or 84"):
        atari.build_conv_net((4, 64, 64), 6)


def test_atari_resumes(printed_score, run_example):
    run_example("atari", "--resume run --steps 400")
    assert read_summary()["steps"] == 400


def test_atari_plays_a_model_of_version_3_1(run_example, capsys):
    model = MODELS / "e2b4f5d-atari.pt"
    run_example("atari", f"--load {model} --eval-episodes 1 --max-episode-steps 20")
    assert "-v0: return" in capsys.readouterr().out


def test_atari_resumes_a_checkpoint_of_version_4_0(run_example, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(MODELS / "85c97b3-atari-checkpoint.pt", "run/checkpoint.pt")
    run_example("atari", "--resume run --steps 50")
    assert read_summary()["steps"] == 50


def test_atari_resumes_a_checkpoint_of_version_4_1(run_example, tmp_path):
    checkpoint = torch.load(MODELS / "acaee29-atari-checkpoint.pt")
    checkpoint["components"] = ["DiscountScheduleAgent", "ReplayBuffer", "ActionRepeatCollector"]
    for name in "max_repeat", "average_steps":
        del checkpoint["config"][name]
    del checkpoint["trainer"]["average"]
    del checkpoint["trainer"]["agent"]["buffer"]["priorities"]
    (tmp_path / "run").mkdir()
    torch.save(checkpoint, "run/checkpoint.pt")
    run_example("atari", "--resume run")
    assert read_summary()["config"]["max_repeat"] == 100


def collect_actions(selected_action, count):
    """Return the actions that replay stores, and those that the emulator gets on every frame."""
    config = make_test_config(
        env=atari.ENV_IDS["Boxing"], steps=count, epsilon_start=0, epsilon_end=0
    )
    instance = EnvFactory(config, None).create_instance()
    collector = atari.ExecutedActionCollector(config, SyncBatch([instance]), make_rng())
    emulator = instance.env.unwrapped
    emulator_actions = []
    emulator_step = emulator.step
    emulator.step = lambda action: emulator_actions.append(action) or emulator_step(action)
    buffer = run_collector(collector, lambda _: torch.eye(18)[[selected_action]], count)
    buffer.choose = np.arange
    return buffer.sample(count).actions.tolist(), emulator_actions


def test_executed_action_collector_stores_what_the_emulator_got():
    stored_actions, emulator_actions = collect_actions(selected_action=3, count=200)
    frame_skip = 4
    assert stored_actions == emulator_actions[::frame_skip]


def test_atari_replaces_a_twentieth_of_the_actions():
    stored_actions, _ = collect_actions(selected_action=3, count=500)
    assert np.mean(np.array(stored_actions) != 3) == pytest.approx(0.05, abs=0.035)


def measure_td_target(discount, updates, **settings):
    """Return the target of an `AtariAgent` for a reward of 0 and the next values (0, 8)."""
    config = make_test_config(**settings)
    agent = create_agent(config, atari.AtariAgent, lambda: make_constant_network(0, 8), make_rng())
    agent.updates = updates
    (agent.agents[0] if config.twin else agent).buffer.sampled_indices = np.array([0])
    loss = agent.update(
        make_terminal_batch([0], [0.0])._replace(discounts=torch.tensor([discount]))
    )
    assert agent.target(torch.zeros(1, 1)).tolist() == [[0, 8]]  # a twin acts on these values
    return (2 * loss) ** 0.5


@pytest.mark.parametrize("updates, discount", [(0, 0.9**6), (50, 0.9**3.5), (100, 0.9)])
def test_atari_agent_raises_the_discount(updates, discount):
    epsilon_greedy_value = 0.975 * 8  # half of the random actions are the greedy one
    target = measure_td_target(0.9, updates, steps=100)
    assert target == pytest.approx(epsilon_greedy_value * discount)


@pytest.mark.parametrize(
    "settings, expected_value",
    [
        (dict(n_step=2), 0.95**2 * 8 + (1 - 0.95**2) * 4),
        (dict(env_kwargs=dict(epsilon=0)), 8),
        (dict(env_kwargs=dict(epsilon=0.5)), 6),
        (dict(twin=True), 0.975 * 8),
    ],
)
def test_atari_agent_expects_the_random_actions_of_the_environment(settings, expected_value):
    assert measure_td_target(1.0, 0, **settings) == pytest.approx(expected_value)


def test_background_subtraction_removes_the_mean_of_the_first_frames():
    layer = atari_networks.BackgroundSubtraction((3, 2, 4))
    background = torch.rand(1, 3, 2, 1).expand(1, 3, 2, 4)
    for index in range(1000):
        layer(background + (-1) ** index)
    torch.testing.assert_close(layer(background + 5), torch.full((1, 4, 3, 2), 5.0))


@pytest.mark.parametrize("order", [("UP", "UPLEFT", "LEFT"), ("UPFIRE", "FIRE", "DOWNFIRE")])
def test_joystick_head_generalizes_to_actions_with_the_same_direction(order):
    names = gym.make(atari.ENV_IDS["Boxing"]).unwrapped.get_action_meanings()
    head = atari_networks.JoystickHead(feature_count=1, action_count=18)
    head(torch.ones(1, 1))[0, names.index("UP")].backward()
    torch.optim.SGD(head.parameters(), lr=1, maximize=True).step()
    values = dict(zip(names, head(torch.ones(1, 1))[0].tolist(), strict=True))
    highest, middle, lowest = (values[name] for name in order)
    assert highest > middle > lowest
