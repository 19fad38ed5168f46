"""The exceptions that end a run early."""

from ddqn import InputError

__all__ = ["DivergenceError", "InputError", "Terminated", "WorkerError"]


class DivergenceError(FloatingPointError):
    """A loss, a Q-value or a return is not finite."""


class WorkerError(RuntimeError):
    """An environment in a subprocess raised an exception, or its process died."""


class Terminated(SystemExit):
    """A signal ended the run. The exit code is 128 plus the signal's number, as in a shell."""
