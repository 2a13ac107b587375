"""Sending a folder from the main process to machines that do not share it."""

from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from nibbletune.errors import NibbletuneError
from nibbletune.team.exchanges import Processes

_BYTES_AT_ONCE = 1 << 24


def copy_folder(processes: Processes, folder: Path, receivers: Collection[int]) -> None:
    """Every process calls it. The main one reads its `folder`, and each receiver fills its own."""
    files = (path for path in folder.rglob("*") if path.is_file()) if processes.is_main else ()
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    for name, size in processes.from_main(sizes).items():
        pieces = [min(_BYTES_AT_ONCE, size - start) for start in range(0, size, _BYTES_AT_ONCE)]
        if processes.is_main:
            with (folder / name).open("rb") as source:
                for length in pieces:
                    source.readinto(piece := bytearray(length))
                    for rank in receivers:
                        processes.send(piece, rank)
        elif processes.rank in receivers:
            path = within(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as copy:
                copy.writelines(map(processes.received_from_main, pieces))


def within(folder: Path, name: str) -> Path:
    """For a name that another machine has sent."""
    path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    if path.anchor or not path.parts or ".." in path.parts:
        raise NibbletuneError(f"The main process named a file outside {folder}: {name}")
    return folder / name
