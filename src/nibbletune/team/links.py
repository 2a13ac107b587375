"""A connection from each process to the main one, apart from those that carry tensors."""

import json
import os
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nibbletune.errors import some_of
from nibbletune.progress import say
from nibbletune.team.network import is_loopback, plain

_KEY = "nibbletune/main"
_SECONDS_BETWEEN_TRIES, _SECONDS_TO_GREET, _SECONDS_BEFORE_A_NOTE = 0.05, 10, 30
_LONGEST_MESSAGE = 1 << 16


class Link:
    """It carries lines of JSON. An empty line is a heartbeat."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket, self.name = connection, ""
        self.own_address = plain(connection.getsockname()[0])
        self.is_open, self.last_heard = True, time.monotonic()
        self._unread = b""

    def send(self, **message: Any) -> None:
        with suppress(OSError):  # a loss shows in reading
            self.socket.send((json.dumps(message) if message else "").encode() + b"\n")

    def next_message(self) -> dict[str, Any] | None:
        """Does not wait."""
        while self.is_open and b"\n" not in self._unread:
            try:
                arrived = self.socket.recv(_LONGEST_MESSAGE)
            except BlockingIOError:
                return None
            except OSError:
                arrived = b""
            self._unread, self.last_heard = (self._unread + arrived).lstrip(), time.monotonic()
            self.is_open = bool(arrived) and len(self._unread) < 2 * _LONGEST_MESSAGE
        line, _, rest = self._unread.partition(b"\n")
        self._unread = rest.lstrip()
        with suppress(ValueError):
            return message if isinstance(message := json.loads(line), dict) else None
        return None

    def awaited(self, deadline: float) -> dict[str, Any]:
        """Empty if none comes."""
        while not (message := self.next_message()) and self.is_open and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return message or {}


@dataclass(frozen=True)
class Meeting:
    links: dict[int, Link]  # by the rank at the other end
    name: str  # new each time, since a launcher's store may hold the keys of an earlier start
    address: str | None  # at which other machines reach this one, if there are any


def name_of(rank: int, host: str | None = None) -> str:
    return f"process {rank} on {host or socket.gethostname()}"


def meet(store: Any, rank: int, size: int, deadline: float) -> Meeting:
    """Raises TimeoutError unless all have come by then."""
    return _call_main(store, rank, deadline) if rank else _await_others(store, size, deadline)


def _await_others(store: Any, size: int, deadline: float) -> Meeting:
    links, name, began = dict[int, Link](), secrets.token_hex(16), time.monotonic()
    with _server(size) as server:
        server.settimeout(1)
        store.set(_KEY, json.dumps([socket.gethostname(), server.getsockname()[1], name]))
        note_at = began + _SECONDS_BEFORE_A_NOTE
        while missing := [rank for rank in range(1, size) if rank not in links]:
            absent = f"process {some_of(missing)}"
            if time.monotonic() > deadline:
                for link in links.values():
                    link.send(absent=absent)
                    link.socket.close()
                raise TimeoutError(absent)
            if time.monotonic() > note_at:
                say(f"Waiting for {absent} to start.")
                note_at = deadline + _SECONDS_BEFORE_A_NOTE
            with suppress(TimeoutError, ConnectionError):
                link = Link(server.accept()[0])
                greeting = link.awaited(time.monotonic() + _SECONDS_TO_GREET)
                if greeting.get("meeting") == name and greeting["rank"] in missing:
                    link.name, links[greeting["rank"]] = greeting["name"], link
                else:
                    link.socket.close()
    addresses = (link.own_address for link in links.values())
    address = next((each for each in addresses if not is_loopback(each)), None)
    for link in links.values():
        link.send(address=address)
    return Meeting(links, name, address)


def _server(size: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        with suppress(OSError):
            family = socket.AF_INET6
            return socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=True)
    return socket.create_server(("", 0), backlog=size)


def _call_main(store: Any, rank: int, deadline: float) -> Meeting:
    while time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_TRIES)
        if not store.check([_KEY]):
            continue
        host, port, name = json.loads(store.get(_KEY))
        try:
            main = (os.environ.get("MASTER_ADDR", host), port)
            link = Link(socket.create_connection(main, _SECONDS_TO_GREET))
        except OSError:  # the port may be that of an earlier start
            continue
        link.name = name_of(0, host)
        link.send(meeting=name, rank=rank, name=name_of(rank))
        answer = link.awaited(deadline + _SECONDS_TO_GREET)
        if "address" in answer:
            beside_main = is_loopback(link.own_address)
            return Meeting({0: link}, name, answer["address"] if beside_main else link.own_address)
        link.socket.close()
        if "absent" in answer:
            raise TimeoutError(answer["absent"])
    raise TimeoutError("process 0")
