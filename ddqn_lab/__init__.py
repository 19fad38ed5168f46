"""ddqn.py for practical use: any environment, long runs, more methods and a fast preset."""

from ddqn import Batch, Transition, epsilon_at, learn, td_target
from ddqn_lab.cli import main, make_parser
from ddqn_lab.config import PRESETS, Config
from ddqn_lab.envs.masks import ActionMaskWrapper
from ddqn_lab.envs.vector_factory import SingleInstanceEnv
from ddqn_lab.errors import DivergenceError, InputError, Terminated, WorkerError
from ddqn_lab.evaluation.episodes import Score
from ddqn_lab.evaluation.policies import evaluate, policy
from ddqn_lab.learning.agents import Agent
from ddqn_lab.learning.collector import Collector
from ddqn_lab.learning.networks import mlp, q_values
from ddqn_lab.learning.normalization import Scaled, ScaledValues
from ddqn_lab.learning.replay import ReplayBuffer
from ddqn_lab.storage.models import load
from ddqn_lab.training.assembly import train
from ddqn_lab.training.callbacks import Callback, ProgressBar
from ddqn_lab.training.trainer import TrainResult

__all__ = [
    "PRESETS", "ActionMaskWrapper", "Agent", "Batch", "Callback", "Collector", "Config",
    "DivergenceError", "InputError", "ProgressBar", "ReplayBuffer", "Scaled", "ScaledValues",
    "Score", "SingleInstanceEnv", "Terminated", "TrainResult", "Transition", "WorkerError",
    "epsilon_at", "evaluate", "learn", "load", "main", "make_parser", "mlp", "policy", "q_values",
    "td_target", "train",
]  # fmt: skip
