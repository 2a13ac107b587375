"""Chromium, driven over the pipe of its DevTools protocol."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from itertools import count

import pytest

_FLAGS = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
_FLAGS += ["--disable-component-update", "--disable-sync", "--no-proxy-server"]


class Tab:
    def __init__(self, pipe):
        self._pipe, self._ids, self._received, self._session = pipe, count(1), b"", {}
        self.events = []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        self.send("Page.enable")
        self.send("Network.enable")

    def send(self, method, **params):
        asked = {"id": next(self._ids), "method": method, "params": params} | self._session
        self._pipe.sendall(json.dumps(asked).encode() + b"\0")
        while (message := self._next()).get("id") != asked["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, url):
        self.send("Page.navigate", url=url)
        self.wait_for(f"location.href.startsWith({url!r}) && document.readyState == 'complete'")

    def value(self, script):
        found = self.send(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def wait_for(self, condition):
        self.value(f"new Promise(done => setInterval(() => ({condition}) && done(), 10))")

    def enter(self, text):
        """Into the field that has the focus, in place of what it holds."""
        self.value("document.activeElement.select()")
        self.send("Input.insertText", text=text)
        self.send("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")

    def _next(self):
        while b"\0" not in self._received:
            piece = self._pipe.recv(2**20)
            assert piece, "Chromium has closed"
            self._received += piece
        message, _, self._received = self._received.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]


@contextmanager
def new_tab(folder):
    if os.name != "posix" or not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium and a POSIX shell")
    flags = [*_FLAGS, "--remote-debugging-pipe", f"--user-data-dir={folder}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    ours, theirs = socket.socketpair()
    ours.settimeout(60)
    command = ["sh", "-c", 'exec "$@" 3<&0 4<&0', "sh", browser, *flags]  # it uses those two
    with subprocess.Popen(command, stdin=theirs, stderr=subprocess.DEVNULL) as process, ours:
        theirs.close()
        try:
            yield Tab(ours)
        finally:
            process.terminate()
