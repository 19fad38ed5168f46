"""`train`: validates its arguments, assembles the components of a run, and starts the `Trainer`."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from torch import nn

import ddqn
from ddqn_lab.config import Config
from ddqn_lab.envs.base import EnvBatch
from ddqn_lab.envs.checks import InstanceReport, compare_instances, probe_instance, read_spaces
from ddqn_lab.envs.factory import EnvFactory, MakeEnv, is_gymnasium_task, validate_instance_count
from ddqn_lab.envs.instance import EnvInstance
from ddqn_lab.envs.masks import has_unused_mask
from ddqn_lab.envs.subprocess import SubprocessBatch
from ddqn_lab.envs.sync import SyncBatch
from ddqn_lab.envs.vector_factory import MakeVectorEnv, make_single_instance_env, open_native_batch
from ddqn_lab.errors import InputError
from ddqn_lab.evaluation.episodes import Evaluator
from ddqn_lab.evaluation.selection import BestModel
from ddqn_lab.learning.agents import Agent, MakeAgent, TwinAgent
from ddqn_lab.learning.collector import Collector
from ddqn_lab.learning.networks import (
    MakeNetwork,
    NetworkMetadata,
    build_network,
    compute_q_values,
    get_metadata,
)
from ddqn_lab.learning.replay import check_replay_memory, estimate_transition_bytes
from ddqn_lab.runtime import TRAINING_STREAM, SignalHandler, configure_torch
from ddqn_lab.storage.directory import RunDirectory
from ddqn_lab.storage.fingerprint import compute_fingerprint
from ddqn_lab.storage.migrations import Saved
from ddqn_lab.storage.models import (
    RunMetadata,
    get_preprocessing_version,
    get_saved_metadata,
    load_weights,
    read_model,
)
from ddqn_lab.training.callbacks import Callback, ConsoleLogger, TensorBoardLogger
from ddqn_lab.training.resuming import get_online_weights, open_checkpoint, restore_trainer
from ddqn_lab.training.savers import CheckpointSaver, MetricsSaver, ModelSaver
from ddqn_lab.training.trainer import Trainer, TrainResult

type Loop = Callable[[Config, Agent, Collector], Iterator[float]]  # a generator of losses
type MakeCollector = Callable[[Config, EnvBatch, np.random.Generator], Collector]
PROBED_INSTANCES = 4  # a vectorized run has only these in its own process
INSTANCES_DIFFER = (
    "environment instances differ under the same seed, so each is another task. If that is not "
    "intended, move the random draws from the constructor or the factory to reset"
)
UNUSED_MASK = (
    "the environment offers an action mask that the agent does not see; return "
    "ddqn_lab.ActionMaskWrapper(env) from make_env"
)


@dataclass(frozen=True)
class Hooks:
    make_env: MakeEnv | None
    make_eval_env: MakeEnv | None
    make_vector_env: MakeVectorEnv | None
    make_network: MakeNetwork | None
    make_agent: MakeAgent
    make_collector: MakeCollector
    loop: Loop

    def get_flags(self) -> dict[str, tuple[str, bool]]:
        """Return, by key in a saved file, a hook's name and whether it is given."""
        return {
            "custom": ("make_network", bool(self.make_network)),
            "custom_eval_env": ("make_eval_env", bool(self.make_eval_env)),
            "custom_vector_env": ("make_vector_env", bool(self.make_vector_env)),
        }


def train(
    config: Config,
    make_env: MakeEnv | None = None,
    make_network: MakeNetwork | None = None,
    out: str | Path | None = None,
    log: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
    make_agent: MakeAgent = Agent,
    loop: Loop = ddqn.learn,
    make_collector: MakeCollector = Collector,
    *,
    callbacks: Sequence[Callback] = (),
    make_eval_env: MakeEnv | None = None,
    make_vector_env: MakeVectorEnv | None = None,
    init_from: str | Path | None = None,
    resume: bool = False,
) -> TrainResult:
    """Train until solved, out of steps or stopped. Files are written only if `out` is given."""
    if make_vector_env and not make_env and config.env in ("", Config.env):
        make_env = partial(make_single_instance_env, make_vector_env)
    env_hooks = make_env, make_eval_env, make_vector_env
    hooks = Hooks(*env_hooks, make_network, make_agent, make_collector, loop)
    validate_hooks(config, hooks)
    validate_paths(config, out, init_from, resume)
    config = replace(config, env="" if make_env else config.env)  # a factory has no id to save
    with configure_torch(config), RunAssembly(config, hooks, out) as run:
        trainer = run.create_trainer(init_from, resume)
        losses = loop(config, cast(Agent, trainer.agent), trainer.collector)  # or its twin
        run.callback(cast(Generator[float], losses).close)
        has_checkpoints = resume or config.checkpoint_seconds > 0
        signals = run.enter_context(SignalHandler(defer=has_checkpoints))
        loggers = [ConsoleLogger(log, out)] if log else []
        savers = run.create_savers(trainer, resume)
        if savers:
            signals.install()
        return trainer.run(losses, [*savers, *loggers, *callbacks], signals, stop, run.warnings)


def validate_hooks(config: Config, hooks: Hooks) -> None:
    mode = config.vectorization_mode
    if hooks.make_env and config.env_kwargs:
        raise InputError(f"env_kwargs is for an id, not for make_env, got {config.env_kwargs}")
    if hooks.make_vector_env and not callable(hooks.make_vector_env):
        raise InputError(
            f"make_vector_env must be a function of num_envs, got {hooks.make_vector_env}"
        )
    if hooks.make_vector_env and mode != "sync":
        raise InputError(f"make_vector_env steps the instances, so drop vectorization_mode={mode}")
    if hooks.make_env and mode == "vector_entry_point":
        raise InputError(f"vectorization_mode={mode} is for an id; pass make_vector_env")
    if not hooks.make_vector_env and mode != "vector_entry_point":
        validate_instance_count("num_envs", config.num_envs)


def validate_paths(config: Config, out: object, init_from: object, resume: bool) -> None:
    for name, path in {"out": out, "init_from": init_from}.items():
        if path == "":  # as from an unset shell variable
            raise InputError(f"{name} must be a path, got an empty string")
    if resume and init_from:
        raise InputError(f"resume=True continues a run, so drop init_from={init_from}")
    for name, value in {"resume": resume, "tensorboard": config.tensorboard}.items():
        if value and not out:
            raise InputError(f"{name}=True needs an output directory, got out={out!r}")


class RunAssembly(ExitStack):
    """Creates the components of one run, and releases them on exit."""

    def __init__(self, config: Config, hooks: Hooks, out: str | Path | None) -> None:
        super().__init__()
        self.config = config
        self.hooks = hooks
        self.directory = self.enter_context(RunDirectory(out)) if out else None
        self.warnings: list[str] = []
        self.has_saved_config = False  # the checkpoint that the run resumes has its settings

    def create_trainer(self, init_from: str | Path | None, resume: bool) -> Trainer:
        if resume and self.directory:
            checkpoint = open_checkpoint(self.directory, self.config, self.hooks.get_flags())
            self.init_from: str | None = checkpoint["init_from"]
            self.has_saved_config = checkpoint["config"] == asdict(self.config)
            weights = get_online_weights(checkpoint)
            trainer = self.create_components(get_saved_metadata(checkpoint), weights)
            self.warnings += restore_trainer(trainer, checkpoint, self.directory)
            return trainer
        self.init_from = str(init_from) if init_from else None
        if not init_from:
            return self.create_components(NetworkMetadata(), None)
        model = read_model(init_from)
        trainer = self.create_components(get_saved_metadata(model), model["weights"])
        trainer.selector.set_best(BestModel(trainer.create_snapshot()))
        return trainer

    def create_components(self, metadata: NetworkMetadata, weights: Saved | None) -> Trainer:
        config = self.config
        hooks = self.hooks
        factory = self.enter_context(EnvFactory(config, hooks.make_env, metadata.encoder_class))
        eval_factory = factory
        if hooks.make_eval_env:
            eval_factory = EnvFactory(config, hooks.make_eval_env, metadata.encoder_class)
            self.enter_context(eval_factory)
        is_sync = config.vectorization_mode == "sync" and not hooks.make_vector_env
        count = config.num_envs if is_sync else min(config.num_envs, PROBED_INSTANCES)
        self.instances = [factory.create_instance() for _ in range(count)]
        template = self.instances[0]
        read_spaces(template)
        metadata.validate_instance(template)

        rng = np.random.default_rng(config.seed)
        agent = create_agent(config, hooks.make_agent, partial(self.create_network, weights), rng)
        evaluator = Evaluator(eval_factory, get_metadata(agent.online).validate_instance)
        report = self.check_instances(agent.online, evaluator.instance)
        envs: EnvBatch = SyncBatch(self.instances)
        if config.vectorization_mode == "async":
            envs = SubprocessBatch(factory, template, config.num_envs, TRAINING_STREAM)
        elif not is_sync:
            envs = open_native_batch(factory, template, config.num_envs, hooks.make_vector_env)
        collector = hooks.make_collector(config, envs, rng)
        has_baseline = config.epsilon_start >= 0.5 and not hooks.make_eval_env and not weights
        return Trainer(config, agent, collector, evaluator, report.shares_state, has_baseline)

    def create_network(self, weights: Saved | None) -> nn.Module:
        network = build_network(self.config, self.instances[0], self.hooks.make_network)
        if weights:
            load_weights(network, weights)
        return network

    def check_instances(self, network: nn.Module, eval_instance: EnvInstance) -> InstanceReport:
        """Probe the instances for a few steps, to find a problem before anything is written."""
        config = self.config
        instance, *peers = self.instances[:PROBED_INSTANCES]
        q = partial(compute_q_values, network, device=config.device)
        buffer_count = 2 if config.twin else 1  # each gets half the transitions, and every frame
        transition_bytes = buffer_count * estimate_transition_bytes(probe_instance(instance, q))
        check_replay_memory(config, buffer_count, transition_bytes)
        read_spaces(eval_instance)
        get_metadata(network).validate_instance(eval_instance)
        if has_unused_mask(instance) and not self.hooks.make_network:
            self.warnings.append(UNUSED_MASK)
        if not self.hooks.make_env and is_gymnasium_task(instance):
            return InstanceReport()
        other = peers[0] if peers else eval_instance
        if not self.hooks.make_eval_env:
            peers.append(eval_instance)
        report = compare_instances(instance, other, peers, q)
        if report.shares_state and max(config.num_envs, config.eval_envs or 1) > 1:
            raise InputError(
                f"environment instances share state, so they cannot run side by side, got "
                f"num_envs={config.num_envs} and eval_envs={config.eval_envs}; "
                "pass `num_envs=1, eval_envs=1`"
            )
        if report.instances_differ:
            self.warnings.append(INSTANCES_DIFFER)
        return report

    def create_savers(self, trainer: Trainer, resume: bool) -> list[Callback]:
        """The checkpoint comes before result.json, which then has the warning if it fails."""
        if not self.directory:
            return []
        metadata = self.describe_run(trainer)
        savers: list[Callback] = [MetricsSaver(self.directory, metadata)]
        if self.config.checkpoint_seconds or resume:  # a checkpoint must not fall behind its run
            savers.append(CheckpointSaver(self.directory, metadata, self.has_saved_config))
        savers.append(ModelSaver(self.directory, metadata))
        if self.config.tensorboard:
            savers.append(TensorBoardLogger(self.directory.path))
        if not resume:
            self.directory.claim()
        return savers

    def describe_run(self, trainer: Trainer) -> RunMetadata:
        network = trainer.agent.online
        metadata = get_metadata(network)
        env = self.instances[0].env.unwrapped
        instances = list(self.instances)
        if not self.hooks.make_eval_env:
            instances.append(trainer.evaluator.instance)
        code = [*vars(replace(self.hooks, make_network=None)).values(), trainer.agent.buffer]
        return RunMetadata(
            config=asdict(self.config),
            task=self.config.env or (env.spec.id if env.spec else type(env).__name__),
            spaces=metadata.dimensions,
            layout=metadata.layout,
            preprocessing=get_preprocessing_version(metadata),
            setup=compute_fingerprint(
                instances, network if self.hooks.make_network else None, code
            ),
            init_from=self.init_from,
            custom=bool(self.hooks.make_network),
            custom_eval_env=bool(self.hooks.make_eval_env),
            custom_vector_env=bool(self.hooks.make_vector_env),
        )


def create_agent(
    config: Config,
    make_agent: MakeAgent,
    make_network: Callable[[], nn.Module],
    rng: np.random.Generator,
) -> Agent | TwinAgent:
    if not config.twin:
        return make_agent(config, make_network, rng)
    agent = TwinAgent(make_agent, config, make_network, rng)
    if agent.online is agent.target:
        raise InputError("with twin=True, make_network must return a new network per call")
    return agent
