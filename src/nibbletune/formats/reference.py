"""The trained tensors as they were when a run began, under their keys in peft's files."""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import load, save

from nibbletune.errors import NibbletuneError
from nibbletune.formats import run


def write(folder: Path, tensors: dict[str, torch.Tensor]) -> str:
    """Returns the checksum."""
    (folder / run.REFERENCE_FILE).write_bytes(stored := save(tensors))
    return hashlib.sha256(stored).hexdigest()


def read(folder: Path) -> dict[str, torch.Tensor] | None:
    """None if the run's objective kept none."""
    record, path = run.read_record(folder), folder / run.REFERENCE_FILE
    if not (expected := record and record.progress and record.progress.reference_checksum):
        return None
    if not path.is_file() or hashlib.sha256(stored := path.read_bytes()).hexdigest() != expected:
        raise NibbletuneError(
            f"{path} is missing or damaged. It holds the adapter as the run began. Copy it again."
        )
    return load(stored)
