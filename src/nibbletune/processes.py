"""The processes that a launcher started for one run. The first of them writes and speaks."""

from nibbletune.team.exchanges import ONE_PROCESS, Processes
from nibbletune.team.joining import joined
from nibbletune.team.launcher import (
    launched_rank,
    launched_size,
    launching_words,
    own_device,
    processes_on_this_machine,
)

__all__ = [
    "ONE_PROCESS",
    "Processes",
    "joined",
    "launched_rank",
    "launched_size",
    "launching_words",
    "own_device",
    "processes_on_this_machine",
]
