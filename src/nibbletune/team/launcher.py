"""What a launcher such as torchrun has told this process."""

import os
import sys
from contextlib import suppress

import psutil
import torch

from nibbletune import devices
from nibbletune.errors import NibbletuneError


def launched_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def launched_rank() -> int:
    return int(os.environ.get("RANK", 0)) if launched_size() > 1 else 0


def rank_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if launched_size() > 1 else 0


def processes_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched_size() > 1 else 1


def launching_words() -> list[str]:
    """What was typed before `train`: with a launcher, its name and flags too."""
    if launched_size() > 1 and (own := sys.argv[1:]):
        with suppress(psutil.Error):
            typed = psutil.Process(os.getppid()).cmdline()
            if typed[-len(own) - 1 :] == ["nibbletune", *own]:
                return typed[: -len(own)]
    return ["nibbletune"]


def own_device(requested: str) -> torch.device:
    """Under a launcher, each process has a card to itself."""
    device = devices.choose_device(requested)
    if launched_size() == 1 or device == devices.CPU:
        return device
    if not devices.has_own_memory(device) or device.index is not None:
        raise NibbletuneError(f"Several processes cannot share {device}. Use --device auto or cpu.")
    index, cards = rank_on_this_machine(), getattr(torch, device.type)
    if index >= cards.device_count():
        raise NibbletuneError(f"Start one process for each of the {cards.device_count()} cards.")
    cards.set_device(index)
    return torch.device(device.type, index)
