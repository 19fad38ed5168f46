"""A run's directory, with atomic writes, and reading its archives."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock, Timeout

from ddqn_lab.errors import InputError

RUN_FILES = "metrics.csv", "model.pt", "checkpoint.pt"
ZIP_DIRECTORY_FLAG = 0x10


class RunDirectory(ExitStack):
    """The files of one run. It is locked until exit, so that no two runs write to it."""

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path = Path(path).expanduser()

    def lock(self) -> None:
        lock_path = self.path / "run.lock"
        with self.wrap_os_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self.enter_context(FileLock(lock_path, blocking=False))
            except Timeout:
                raise InputError(f"out={self.path} is in use by a running process") from None
        if os.name == "posix":  # on Windows, FileLock removes the file itself
            self.callback(lock_path.unlink, missing_ok=True)

    def claim(self) -> None:
        """Lock the directory for a new run."""
        self.lock()
        if any((self.path / name).exists() for name in RUN_FILES):
            raise InputError(f"out={self.path} already holds a run; resume it, or choose another")

    @contextmanager
    def wrap_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write to out={self.path}: {error}") from error

    def write_atomically(self, writers: Mapping[str, Callable[[BinaryIO], object]]) -> None:
        """Write each named file to a temporary path, and rename them once all are complete."""
        with self.wrap_os_errors(), ExitStack() as stack:
            for name, write in writers.items():
                stack.callback((self.path / f"{name}.tmp").unlink, missing_ok=True)
                with open(self.path / f"{name}.tmp", "wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())  # or a power cut could leave a renamed, empty file
            for name in writers:
                (self.path / f"{name}.tmp").replace(self.path / name)


def encode_json(content: dict[str, Any]) -> bytes:
    return json.dumps(convert_to_json(content), indent=2).encode()


def convert_to_json(value: Any) -> Any:
    """Replace what strict JSON cannot hold, such as infinity or a tuple key, with a string."""
    if isinstance(value, dict):
        return {str(key): convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(convert_to_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if isinstance(value, int | float | str | None) else str(value)


def read_summary(directory: Path) -> dict[str, Any]:
    """Return the content of result.json, or nothing if it is missing or damaged."""
    try:
        return dict(json.loads((directory / "result.json").read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def write_archive(content: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:  # torch raises this while it handles a failed write
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read_archive(path: Path, max_format: int, key: str, mmap: bool = False) -> dict[str, Any]:
    """Load a file that has a config and `key`, unless it is damaged or has a later format."""
    if not os.path.isfile(path):
        raise InputError(f"there is no file {path}")
    message = f"{path} is damaged, or is not a ddqn file of format {max_format} or lower"
    try:
        verify_checksums(path)
        content = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=mmap))
        has_keys = isinstance(content["config"], dict) and isinstance(content[key], dict)
        is_valid = has_keys and 1 <= content["format"] <= max_format
    except Exception as error:  # empty, truncated and foreign files each raise another type
        raise InputError(message) from error
    if not is_valid:
        raise InputError(message)
    return content


def verify_checksums(path: Path) -> None:
    """`torch.load` verifies none. After `set_crc32_options(False)`, `torch.save` writes none."""
    with zipfile.ZipFile(path) as archive:
        has_directory = any(item.external_attr & ZIP_DIRECTORY_FLAG for item in archive.filelist)
        has_checksums = any(item.CRC for item in archive.filelist)
        if has_directory or (has_checksums and archive.testzip() is not None):
            raise zipfile.BadZipFile(path)
