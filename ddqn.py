"""DQN and Double DQN, with the other Q-learning variants as settings of the same loop.

A network Q(s, a; θ) estimates the discounted return of taking action a in state s and acting
greedily afterwards. Training repeats three phases, each at its own rate:

1. Collect: act ε-greedily, and store the transition (s, a, r, s') in a replay buffer.
2. Update: sample a batch of transitions, and regress Q(s, a; θ) on the TD target y.
3. Sync: copy the online weights θ to the target weights θ⁻.

    DQN         y = r + γ · Q(s', argmax_a Q(s', a; θ⁻); θ⁻)  =  r + γ · max_a Q(s', a; θ⁻)
    Double DQN  y = r + γ · Q(s', argmax_a Q(s', a; θ ); θ⁻)

Shapes: B is the batch size, A the number of actions, and S the size of a state.
"""

import argparse
import copy
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn


@dataclass
class Config:
    """Hyperparameters. Each field is a command-line flag, with `doc` as its help text."""

    env: str = field(default="CartPole-v1", doc="Gymnasium environment id")
    seed: int = field(default=0, doc="random seed")
    steps: int = field(default=100_000, doc="maximum steps, summed over environments")
    eval_every: int = field(default=1000, doc="steps between evaluations")
    goal: float | None = field(default=None, doc="return to stop at; None: reward_threshold")
    # 1. Collect
    num_envs: int = field(default=1, doc="number of environment instances")
    collect_steps: int = field(default=1, doc="steps per instance per iteration")
    epsilon_start: float = field(default=1.0, doc="initial probability of a random action")
    epsilon_end: float = field(default=0.3, doc="final probability of a random action")
    epsilon_steps: int = field(default=20_000, doc="steps over which epsilon decays")
    buffer_size: int | None = field(default=50_000, doc="replay capacity; None: num_envs")
    # 2. Update
    double: bool = field(default=False, doc="select the next action with the online network")
    gamma: float = field(default=0.99, doc="discount factor")
    warmup: int = field(default=320, doc="transitions stored before the first update")
    gradient_steps: int = field(default=1, doc="updates per iteration")
    batch_size: int | None = field(default=64, doc="transitions per update; None: num_envs")
    hidden: tuple[int, ...] = field(default=(512, 128), doc="hidden layer sizes")
    lr: float = field(default=0.0007, doc="learning rate")
    huber_delta: float = field(default=math.inf, doc="Huber threshold; 0: MAE, inf: MSE / 2")
    max_grad_norm: float = field(default=math.inf, doc="gradient clipping threshold")
    # 3. Sync
    sync_every: int = field(default=15, doc="updates between target network syncs")
    polyak: float = field(default=0.0, doc="Polyak averaging coefficient; 0: hard copy")

    def __post_init__(self) -> None:
        for name, field_type in get_type_hints(type(self)).items():
            value = convert_to_builtin(name, field_type, getattr(self, name))
            validate_range(name, value)
            setattr(self, name, value)
        validate_buffer_size(self)


# Each variant changes the rates of the three phases, or disables replay or the target network.
PRESETS: dict[str, dict[str, Any]] = {
    "dqn": dict(lr=0.0005),
    "online": dict(sync_every=1, buffer_size=1, batch_size=1, warmup=0),
    "parallel": dict(sync_every=1, num_envs=8, buffer_size=None, batch_size=None, warmup=0),
    "replay": dict(sync_every=1, collect_steps=4, gradient_steps=4),
    "polyak": dict(sync_every=1, polyak=0.99),
    "fitted": dict(collect_steps=1000, gradient_steps=1000, sync_every=100),
}


def learn(config: Config, agent: Agent, collector: Collector) -> Iterator[float]:
    """Run the training loop, and yield the latest loss after each iteration."""
    batch_size = config.batch_size or config.num_envs
    loss = math.nan
    while collector.steps < config.steps:
        for _ in range(config.collect_steps):
            collector.collect(agent.online, agent.buffer)  # 1. Collect
        if len(agent.buffer) >= max(config.warmup, batch_size):
            for _ in range(config.gradient_steps):
                batch = agent.buffer.sample(batch_size)
                loss = agent.update(batch)  # 2. Update
                if agent.updates % config.sync_every == 0:
                    agent.sync()  # 3. Sync
        yield loss


@torch.no_grad()
def td_target(online: nn.Module, target: nn.Module, batch: Batch, double: bool) -> Tensor:
    """Return y = r + γ · Q(s', a'; θ⁻), of shape (B,), where a' is the greedy next action.

    The maximum of noisy estimates is biased upward, so DQN overestimates. With `double`, θ
    selects a' and θ⁻ evaluates it, which reduces the bias as far as their errors are independent.
    """
    next_q: Tensor = target(batch.next_states)  # (B, A)
    if double:
        next_actions = online(batch.next_states).argmax(dim=1, keepdim=True)  # (B, 1)
    else:
        next_actions = next_q.argmax(dim=1, keepdim=True)
    next_values = next_q.gather(1, next_actions).squeeze(1)  # (B,)
    is_terminal = batch.discounts == 0
    next_values = next_values.masked_fill(is_terminal, 0)  # 0 · ±inf would be NaN
    return batch.rewards + batch.discounts * next_values


def compute_huber_loss(q: Tensor, y: Tensor, delta: float) -> Tensor:
    """Return the loss per sample: ½e² if |e| ≤ δ, else δ(|e| − ½δ), for the error e = q − y.

    The result is divided by min(δ, 1), so that δ = 0 gives the MAE and δ = ∞ half the MSE.
    """
    if delta < 1:
        return nn.functional.smooth_l1_loss(q, y, beta=delta, reduction="none")
    return nn.functional.huber_loss(q, y, delta=delta, reduction="none")


class Agent:
    """The online network θ, the target network θ⁻, the optimizer and the replay buffer."""

    def __init__(self, config: Config, network: nn.Module, rng: np.random.Generator) -> None:
        self.config = config
        self.buffer = ReplayBuffer(config.buffer_size or config.num_envs, rng)
        self.online = network.eval()  # only `update` uses training mode
        self.target = copy.deepcopy(self.online)
        self.optimizer = self.make_optimizer(self.online)
        self.updates = 0

    def make_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        # The negligible weight_decay keeps RMSprop's sqrt input nonzero: sqrt(0) is slow on CPUs.
        return torch.optim.RMSprop(network.parameters(), lr=self.config.lr, weight_decay=1e-14)

    def losses(self, q: Tensor, y: Tensor) -> Tensor:
        return compute_huber_loss(q, y, self.config.huber_delta)  # (B,)

    def update(self, batch: Batch) -> float:
        """Take one gradient step on `batch`, and return the loss.

        This is a semi-gradient method: y depends on the weights, but is treated as a constant.
        It minimizes no fixed objective, so convergence is not guaranteed.
        """
        y = td_target(self.online, self.target, batch, self.config.double)  # (B,)

        self.online.train()
        values = self.online(batch.states)  # (B, A)
        q = values.gather(1, batch.actions.unsqueeze(1)).squeeze(1)  # (B,)
        loss = self.losses(q, y).mean()
        if not math.isfinite(loss.item()):
            raise FloatingPointError(f"loss must be finite, got {loss.item()}; lr={self.config.lr}")

        self.optimizer.zero_grad()
        loss.backward()
        if self.config.max_grad_norm < math.inf:
            nn.utils.clip_grad_norm_(self.online.parameters(), self.config.max_grad_norm)
        self.optimizer.step()
        self.online.eval()
        self.updates += 1
        return loss.item()

    def sync(self) -> None:
        """Set θ⁻ ← polyak · θ⁻ + (1 − polyak) · θ.

        An update of Q(s, a) also changes Q(s', ·). Holding θ⁻ fixed between syncs keeps that
        change out of the targets.
        """
        polyak = self.config.polyak
        weights = self.online.state_dict()
        for name, target_weight in self.target.state_dict().items():
            if polyak > 0 and target_weight.is_floating_point():
                weights[name] = polyak * target_weight + (1 - polyak) * weights[name]
        self.target.load_state_dict(weights)


class Transition(NamedTuple):
    """One environment step. `discount` is γ, or 0 if `next_state` is terminal."""

    state: np.ndarray
    action: int
    reward: float
    next_state: np.ndarray
    discount: float


class Batch(NamedTuple):
    states: Tensor  # (B, S)
    actions: Tensor  # (B,)
    rewards: Tensor  # (B,)
    next_states: Tensor  # (B, S)
    discounts: Tensor  # (B,)


class ReplayBuffer:
    """A ring buffer of the latest `capacity` transitions.

    Consecutive transitions are correlated. Uniform sampling decorrelates a batch, and reuses data.
    """

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self.capacity = capacity
        self.rng = rng
        self.transitions: list[Transition] = []
        self.position = 0  # index of the next write

    def __len__(self) -> int:
        return len(self.transitions)

    def add(self, transition: Transition) -> None:
        if len(self) < self.capacity:
            self.transitions.append(transition)
        else:
            self.transitions[self.position] = transition  # evicts the oldest
        self.position = (self.position + 1) % self.capacity

    def sample(self, batch_size: int) -> Batch:
        indices = self.rng.choice(len(self), batch_size, replace=False)
        transitions = [self.transitions[index] for index in indices.tolist()]
        return Batch(
            states=convert_to_tensor([item.state for item in transitions]),
            actions=convert_to_tensor([item.action for item in transitions], np.int64),
            rewards=convert_to_tensor([item.reward for item in transitions]),
            next_states=convert_to_tensor([item.next_state for item in transitions]),
            discounts=convert_to_tensor([item.discount for item in transitions]),
        )


def convert_to_tensor(values: Sequence[Any], dtype: type = np.float32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype))


def build_mlp(state_size: int, action_count: int, hidden_sizes: Sequence[int]) -> nn.Sequential:
    """Return a Q-network that maps states (B, S) to action values (B, A)."""
    sizes = [state_size, *hidden_sizes]
    network = nn.Sequential(nn.Flatten())
    for input_size, output_size in itertools.pairwise(sizes):
        network.append(nn.Linear(input_size, output_size))
        network.append(nn.ReLU())
    network.append(nn.Linear(sizes[-1], action_count))
    return network


@torch.no_grad()
def q_values(network: nn.Module, states: Sequence[Any]) -> np.ndarray:
    values: Tensor = network(convert_to_tensor(states))  # (B, A)
    return values.numpy()


def epsilon_at(step: int, config: Config) -> float:
    """Return ε at `step`. It decays exponentially from `epsilon_start` to `epsilon_end`."""
    if step >= config.epsilon_steps:
        return config.epsilon_end
    decay = math.pow(0.01, step / config.epsilon_steps)  # from 1 to 0.01
    share = (decay - 0.01) / 0.99  # from 1 to 0
    return config.epsilon_end + share * (config.epsilon_start - config.epsilon_end)


class Collector:
    """Steps each environment instance with an ε-greedy policy, and stores the transitions."""

    def __init__(self, config: Config, envs: Sequence[Any], rng: np.random.Generator) -> None:
        self.config = config
        self.envs = envs
        self.rng = rng
        seeds = rng.integers(2**31, size=len(envs)).tolist()
        self.states = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        self.steps = 0

    def collect(self, network: nn.Module, buffer: ReplayBuffer) -> None:
        epsilon = epsilon_at(self.steps, self.config)
        values = q_values(network, self.states)  # (num_envs, A)
        remaining_steps = self.config.steps - self.steps
        for i in range(min(len(self.envs), remaining_steps)):
            action = self.epsilon_greedy(values[i], epsilon)
            buffer.add(self.step(i, action))

    def epsilon_greedy(self, values: np.ndarray, epsilon: float) -> int:
        if self.rng.random() < epsilon:
            return int(self.rng.integers(len(values)))
        return int(values.argmax())

    def step(self, i: int, action: int) -> Transition:
        state = copy.copy(self.states[i])  # an environment may overwrite its observation array
        self.states[i], reward, terminated, truncated, _ = self.envs[i].step(action)
        next_state = copy.copy(self.states[i])
        self.steps += 1
        if terminated or truncated:
            self.states[i], _ = self.envs[i].reset()
        # A truncated episode did not reach a terminal state, so its target still bootstraps.
        discount = 0.0 if terminated else self.config.gamma
        return Transition(state, action, float(reward), next_state, discount)


# The algorithm ends here. The rest is evaluation, output, validation and the command line.

EVALUATION_EPISODES = 10  # per row of metrics
TEST_EPISODES = 100  # for the solved criterion, and for the final return
SOLVED_MARGIN = 3  # standard errors above the goal
DEFAULT_TIME_LIMIT = 1000  # for evaluation, because a greedy policy may loop forever


class Episode(NamedTuple):
    total_reward: float  # r₀ + r₁ + …
    q_predicted: float  # max_a Q(s₀, a)
    q_actual: float  # r₀ + γr₁ + …


def run_episode(network: nn.Module, env: gym.Env[Any, Any], gamma: float) -> Episode:
    """Run the next episode of `env` with the greedy policy of `network`."""
    state, _ = env.reset()
    q_predicted = q_values(network, [state]).max().item()
    total_reward = 0.0
    q_actual = 0.0
    discount = 1.0
    terminated = truncated = False
    while not (terminated or truncated):
        action = int(q_values(network, [state]).argmax())
        state, reward, terminated, truncated, _ = env.step(action)
        total_reward += float(reward)
        q_actual += discount * float(reward)
        discount *= gamma
    return Episode(total_reward, q_predicted, q_actual)


def evaluate_policy(network: nn.Module, env: Any, config: Config) -> tuple[Episode, bool]:
    """Return the means over consecutive episodes, and whether they show that `env` is solved."""
    goal = env.spec.reward_threshold if config.goal is None else config.goal
    mean, _ = run_episodes(network, env, config.gamma, EVALUATION_EPISODES)
    if not reaches_threshold(mean.total_reward, goal):
        return mean, False
    test_mean, standard_error = run_episodes(network, env, config.gamma, TEST_EPISODES)
    return mean, reaches_threshold(test_mean.total_reward - SOLVED_MARGIN * standard_error, goal)


def run_episodes(network: nn.Module, env: Any, gamma: float, count: int) -> tuple[Episode, float]:
    """Return the means over `count` episodes, and the standard error of the mean return."""
    episodes = [run_episode(network, env, gamma) for _ in range(count)]
    mean = Episode(*np.mean(episodes, axis=0).tolist())
    if not np.isfinite(mean).all():
        raise FloatingPointError(f"rewards and Q-values must be finite, got {mean}")
    return_std = np.std([episode.total_reward for episode in episodes])
    return mean, return_std / math.sqrt(count)


def reaches_threshold(value: float, threshold: float | None) -> bool:
    """Return whether value ≥ threshold, with a tolerance for the rounding of float32 rewards."""
    if threshold is None:
        return False
    return value >= threshold or math.isclose(value, threshold, rel_tol=1e-6, abs_tol=1e-12)


def train(config: Config, output_directory: str | Path) -> nn.Module:
    """Train until solved or `config.steps`. Save and return the best evaluated network."""
    agent, collector = initialize_training(config)
    eval_env = make_eval_env(config)
    run_directory = RunDirectory(output_directory)
    best_return = -math.inf
    start_time = time.time()
    for loss in learn(config, agent, collector):
        if not is_evaluation_due(collector.steps, config):
            continue
        mean, solved = evaluate_policy(agent.online, eval_env, config)
        row = {
            "step": collector.steps,
            "seconds": time.time() - start_time,
            "loss": loss,
            "return": mean.total_reward,
            "q_predicted": mean.q_predicted,
            "q_actual": mean.q_actual,
        }
        run_directory.log_row(row)
        if solved or mean.total_reward >= best_return:
            best_return = mean.total_reward  # a maximum, so biased upward
            best_network = copy.deepcopy(agent.online)
            run_directory.save_model(best_network, config)
        if solved:
            break
    test_mean, _ = run_episodes(best_network, eval_env, config.gamma, TEST_EPISODES)
    print_summary(agent, collector.steps, solved, test_mean.total_reward, run_directory.path)
    return best_network


def initialize_training(config: Config) -> tuple[Agent, Collector]:
    envs = [make_env(config.env) for _ in range(config.num_envs)]
    (state_size,) = envs[0].observation_space.shape
    torch.manual_seed(config.seed)
    rng = np.random.default_rng(config.seed)
    network = build_mlp(state_size, envs[0].action_space.n, config.hidden)
    return Agent(config, network, rng), Collector(config, envs, rng)


def make_env(env_id: str, **env_kwargs: Any) -> Any:
    """Return the environment with flat observations, and actions numbered from 0."""
    env: Any = gym.make(env_id, **env_kwargs)
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise InputError(f"env={env_id} must have Discrete actions, got {env.action_space}")
    if not env.observation_space.is_np_flattenable:
        raise InputError(f"env={env_id} must have fixed-size states, got {env.observation_space}")
    env = gym.wrappers.FlattenObservation(env)
    if env.observation_space.dtype == np.uint8 and 255 in env.observation_space.high:
        raise InputError(f"env={env_id} has image observations; add a wrapper that returns floats")
    first_action = env.action_space.start
    return gym.wrappers.TransformAction(env, lambda action: first_action + action, None)


def make_eval_env(config: Config) -> Any:
    env = make_env(config.env)
    if not env.spec.max_episode_steps:
        print(f"env={config.env} has no max_episode_steps; evaluation uses {DEFAULT_TIME_LIMIT}")
        env = gym.wrappers.TimeLimit(env, DEFAULT_TIME_LIMIT)
    env.reset(seed=config.seed)  # only once: a seed may rewind the environment's data
    return env


def is_evaluation_due(step: int, config: Config) -> bool:
    """Return whether this iteration was the last, or crossed a multiple of `eval_every`."""
    steps_per_iteration = config.num_envs * config.collect_steps
    return step >= config.steps or step % config.eval_every < steps_per_iteration


class RunDirectory:
    """Writes metrics.csv and model.pt. It stays empty, and so reusable, until the first row."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.path.mkdir(parents=True, exist_ok=True)
        if any(self.path.iterdir()):
            raise InputError(f"output directory {self.path} is not empty")
        self.open_mode = "x"  # fails if a concurrent run has created metrics.csv

    def log_row(self, row: dict[str, float]) -> None:
        print(*(f"{name} {value:<8.6g}" for name, value in row.items()), flush=True)
        with open(self.path / "metrics.csv", self.open_mode, encoding="utf-8") as file:
            if self.open_mode == "x":
                print(*row.keys(), sep=",", file=file)
            print(*row.values(), sep=",", file=file)
        self.open_mode = "a"

    def save_model(self, network: nn.Module, config: Config) -> None:
        model = {"format": 1, "config": asdict(config), "weights": network.state_dict()}
        temporary_path = self.path / "model.tmp"
        torch.save(model, temporary_path)
        temporary_path.replace(self.path / "model.pt")  # atomic, so never partly written


def print_summary(agent: Agent, steps: int, solved: bool, test_return: float, path: Path) -> None:
    if agent.updates < agent.config.sync_every:
        settings = f"warmup={agent.config.warmup} or sync_every={agent.config.sync_every}"
        print(f"warning: {agent.updates} updates and no sync; raise steps, or lower {settings}")
    status = "Solved" if solved else "Finished"
    print(f"{status} after {steps} steps, test return {test_return:g}: {path}")


class InputError(ValueError):
    """An invalid setting or an unsupported environment. `main` reports it without a traceback."""


def convert_to_builtin(name: str, field_type: Any, value: Any) -> Any:
    """Convert numpy values, which `torch.load` rejects, and integers written like 1e5."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(convert_to_builtin(name, field_type, item) for item in value)
    if isinstance(value, float) and field_type in (int, int | None, tuple[int, ...]):
        if not value.is_integer():
            raise InputError(f"{name} must be an integer, got {value}")
        return int(value)
    return value


POSITIVE_FIELDS = (
    "steps", "eval_every", "num_envs", "collect_steps", "buffer_size", "gradient_steps",
    "batch_size", "hidden", "max_grad_norm", "sync_every",
)  # fmt: skip


def validate_range(name: str, value: Any) -> None:
    """Each condition is negated, because NaN fails every comparison."""
    if name in POSITIVE_FIELDS and value is not None and not np.greater(value, 0).all():
        raise InputError(f"{name} must be positive, got {value}")
    if name in ("epsilon_steps", "warmup", "huber_delta") and not value >= 0:
        raise InputError(f"{name} must be non-negative, got {value}")
    if name in ("epsilon_start", "epsilon_end", "gamma") and not 0 <= value <= 1:
        raise InputError(f"{name} must be in [0, 1], got {value}")
    if name == "polyak" and not 0 <= value < 1:
        raise InputError(f"polyak must be in [0, 1), got {value}")
    if name == "lr" and not 0 < value < math.inf:
        raise InputError(f"lr must be positive and finite, got {value}")
    if name == "goal" and value is not None and math.isnan(value):
        raise InputError(f"goal must be a number, got {value}")
    if name == "seed" and not 0 <= value < 2**64:
        raise InputError(f"seed must be in [0, 2**64), got {value}")


def validate_buffer_size(config: Config) -> None:
    capacity = config.buffer_size or config.num_envs
    lower_bounds = {
        "warmup": config.warmup,
        "batch_size": config.batch_size or config.num_envs,
        "num_envs * collect_steps": config.num_envs * config.collect_steps,
    }
    for name, bound in lower_bounds.items():
        if capacity < bound:
            raise InputError(f"buffer_size must be at least {name}={bound}, got {capacity}")


def parse_number(text: str) -> int | float:
    return int(text) if text.isdigit() else float(text)


FLAG_OPTIONS: dict[type, dict[str, Any]] = {  # by the type of the default; any other is a number
    bool: dict(action=argparse.BooleanOptionalAction),
    str: dict(type=str),
    tuple: dict(type=parse_number, nargs="*"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)  # presets hold defaults
    parser.add_argument("--preset", choices=PRESETS, help="Q-learning variant")
    parser.add_argument("--out", help="output directory (runs/<timestamp>)")
    for setting in fields(Config):
        flag = "--" + setting.name.replace("_", "-")
        options = FLAG_OPTIONS.get(type(setting.default), dict(type=parse_number))
        help_text = f"{setting.doc or setting.name} ({setting.default})"
        parser.add_argument(flag, help=help_text, **options)
    return parser


def main() -> None:
    parser = build_parser()
    arguments = vars(parser.parse_args())
    output_directory = arguments.pop("out", f"runs/{time.time()}")
    preset = PRESETS[arguments.pop("preset")] if "preset" in arguments else {}
    torch.set_num_threads(1)  # the network is too small to gain from more
    try:
        train(Config(**preset | arguments), output_directory)
    except (InputError, OSError, FloatingPointError, ImportError, gym.error.Error) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted\n")


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no __file__
    main()
