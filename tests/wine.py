"""The Windows kernels as a backend on Linux: cross-compiled, and run under wine on this CPU."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import remote

PREFIX = "wine-"  # of a backend's name


@dataclass(frozen=True)
class Wine:
    build: Path
    variables: dict[str, str]

    def features(self) -> list[str]:
        command = self._command("features")
        return subprocess.check_output(command, env=self.variables, text=True).split()

    def kernels(self, name: str) -> AbstractContextManager[remote.Kernels]:
        return remote.served(name, self._command(name), env=self.variables)

    def _command(self, library: str) -> list[str | Path]:
        return ["wine", self.build / "serve.exe", f"_{library}.pyd"]


@contextmanager
def started(build: Path, folder: Path) -> Iterator[Wine]:
    """With a Windows of its own in `folder`, which offers to install neither .NET nor a browser."""
    own = {"WINEPREFIX": str(folder), "WINEDEBUG": "-all"}
    variables = os.environ | own | {"WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe="}
    # Its services outlive the first program, and would hold that program's pipes open.
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wineserver", "--persistent=600"], env=variables, check=True, **quiet)
    try:
        subprocess.run(["wineboot", "--init"], env=variables, check=True, **quiet)
        yield Wine(build, variables)
    finally:
        subprocess.run(["wineserver", "--kill"], env=variables)
