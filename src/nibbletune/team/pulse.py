"""A small program that sends its parent's heartbeats: python pulse.py PARENT SECONDS SOCKET...

A thread of the parent cannot, while a long native call holds the interpreter's lock. It is run by
its path and imports nothing of the package, so that it needs no torch.
"""

import os
import select
import sys
from contextlib import suppress

import psutil


def beat(parent: int, seconds: float, sockets: list[int]) -> None:
    process = psutil.Process(parent)
    # The parent holds the other end of stdin, which closes the moment that it dies.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], seconds)[0]:
        if process.status() != psutil.STATUS_STOPPED:
            for descriptor in sockets:
                with suppress(OSError):
                    os.write(descriptor, b"\n")


if __name__ == "__main__":
    beat(int(sys.argv[1]), float(sys.argv[2]), list(map(int, sys.argv[3:])))
