"""Which network interface gloo uses, and ending its connections."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from nibbletune.team.exchanges import Processes, ProcessLost

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def plain(address: str) -> str:
    """Without an IPv6 address's zone, or its wrapping around an IPv4 one."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(plain(address)).is_loopback


@contextmanager
def listening_at(address: str | None) -> Iterator[None]:
    """gloo listens where the host's name points, which on many systems no other machine reaches."""
    interfaces = {
        plain(each.address): name
        for name, addresses in (psutil.net_if_addrs() if address else {}).items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    }
    own = interfaces.get(address or "")
    with ExitStack() as stack:
        if own and not os.environ.get(_INTERFACE_VARIABLE) and not _is_named(interfaces):
            os.environ[_INTERFACE_VARIABLE] = own
            stack.callback(os.environ.pop, _INTERFACE_VARIABLE)
        try:
            yield
        except RuntimeError as error:
            raise ProcessLost(
                f"The processes met, but cannot exchange tensors ({str(error).splitlines()[0]}). "
                f"On each machine, set {_INTERFACE_VARIABLE} to the network interface that reaches "
                f"the others{f', which on {socket.gethostname()} is {own}' if own else ''}."
            ) from error


def _is_named(interfaces: dict[str, str]) -> bool:
    try:
        named = [plain(str(each[4][0])) for each in socket.getaddrinfo(socket.gethostname(), None)]
    except OSError:
        return False
    return all(each in interfaces and not is_loopback(each) for each in named)


class Connections:
    """Those between this process and the run's others. gloo offers no way to give up a wait."""

    def __init__(self, processes: Processes, spared: set[int]) -> None:
        ends = processes.gathered([_end(each.laddr) for each in _open_connections()])
        theirs = {end for rank, own in enumerate(ends) if rank != processes.rank for end in own}
        self._known = {
            (each.fd, each.laddr, each.raddr)
            for each in _open_connections()
            if _end(each.raddr) in theirs and each.fd not in spared
        }

    def cut(self) -> None:
        """An exchange that waits on one then fails at once, as does every later one."""
        for each in _open_connections():  # a descriptor may have been closed and used again
            if (each.fd, each.laddr, each.raddr) in self._known:
                with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as twin:
                    twin.shutdown(socket.SHUT_RDWR)


def _open_connections() -> list[Any]:
    with suppress(psutil.Error, OSError):
        process = psutil.Process()
        listed = getattr(process, "net_connections", None) or process.connections  # before 6.0
        return [each for each in listed("tcp") if each.raddr and each.fd >= 0]
    return []


def _end(address: Any) -> str:
    return f"{plain(address.ip)} {address.port}"
