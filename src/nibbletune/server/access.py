"""Where the server listens, and who may ask it."""

import hmac
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address

from nibbletune.errors import NibbletuneError, log
from nibbletune.server.refusals import Refusal

KEY_VARIABLE = "NIBBLETUNE_API_KEY"


@dataclass(frozen=True)
class Access:
    host: str
    family: socket.AddressFamily
    address: str  # that the host stands for
    key: str | None = field(repr=False)

    @classmethod
    def of(cls, host: str, key: str | None, *, allow_no_key: bool) -> "Access":
        key = (os.environ.get(KEY_VARIABLE) or None) if key is None else key
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise NibbletuneError(
                "The API key must be ASCII letters, digits or signs, with no gap."
            )
        try:
            found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise NibbletuneError(
                f"--host '{host}' is neither an address nor a known name."
            ) from None
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        access = cls(host.strip("[]"), family, str(address[0]), key)
        if not (key or _is_loopback(access.address)):
            if not allow_no_key:
                raise NibbletuneError(
                    f"Other computers can reach {host}, so it needs a key. Pass --api-key or set "
                    f"{KEY_VARIABLE}. To let anyone in, pass --allow-no-key."
                )
            log.warning("There is no key, so anyone who can reach this computer can use the model.")
        return access

    def listen(self, port: int) -> socket.socket:
        if not 0 <= port < 2**16:
            raise NibbletuneError(f"--port is a number from 0 to 65535, not {port}.")
        try:
            listener = socket.create_server((self.address, port), family=self.family)
        except OSError as error:
            # Not os.strerror, which knows none of Windows' numbers for sockets.
            reason = (error.strerror or str(error)).partition(" (while ")[0].rstrip(".")
            raise NibbletuneError(
                f"Cannot listen on {self.host}, port {port}: {reason}. "
                "Choose another --port or --host."
            ) from None
        # asyncio sets this only on its own sockets. Without it, a reply can wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def url(self, port: int) -> str:
        host = self.host
        if ip_address(self.address).is_unspecified:
            host = "::1" if self.family == socket.AF_INET6 else "127.0.0.1"
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def check(self, headers: Mapping[str, str]) -> None:
        if self.key:
            self._require_key(self.key, headers.get("authorization", ""))
        else:
            self._refuse_other_sites(headers.get("host", "").lower(), headers.get("origin"))

    @staticmethod
    def _require_key(key: str, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal(
                "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.",
                401,
                code="invalid_api_key",
            )

    def _refuse_other_sites(self, host: str, origin: str | None) -> None:
        """Any site can make a visitor's browser call here, or point its own name at loopback."""
        name = re.sub(r":\d+\Z", "", host).strip("[]")
        is_ours = name in ("localhost", self.host.lower()) or _is_loopback(name)
        if _is_loopback(self.address) and not is_ours:
            raise Refusal(
                "Without a key, this server answers only as localhost. To reach it under another "
                "name, start it with --api-key.",
                403,
            )
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise Refusal("This server takes no requests from the pages of other sites.", 403)


def _is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return False
