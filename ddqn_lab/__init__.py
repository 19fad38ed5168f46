"""ddqn.py for practical use: any environment, long runs, more methods and a fast preset."""

from ddqn import Batch, Transition, epsilon_at, learn, td_target
from ddqn_lab.agents import Agent
from ddqn_lab.buffers import ReplayBuffer
from ddqn_lab.callbacks import Callback, ProgressBar
from ddqn_lab.cli import main, make_parser
from ddqn_lab.collectors import Collector
from ddqn_lab.config import PRESETS, Config
from ddqn_lab.errors import DivergenceError, InputError, Terminated, WorkerError
from ddqn_lab.evaluation import Score, evaluate, policy
from ddqn_lab.networks import mlp, q_values
from ddqn_lab.normalization import Scaled, ScaledValues
from ddqn_lab.runs import train
from ddqn_lab.serialization import load
from ddqn_lab.trainer import TrainResult
from ddqn_lab.vector_factory import SingleInstanceEnv

__all__ = [
    "PRESETS", "Agent", "Batch", "Callback", "Collector", "Config", "DivergenceError",
    "InputError", "ProgressBar", "ReplayBuffer", "Scaled", "ScaledValues", "Score",
    "SingleInstanceEnv", "Terminated", "TrainResult", "Transition", "WorkerError", "epsilon_at",
    "evaluate", "learn", "load", "main", "make_parser", "mlp", "policy", "q_values", "td_target",
    "train",
]  # fmt: skip
