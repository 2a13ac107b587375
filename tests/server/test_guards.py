"""Keys, limits, bad requests, and clients that leave."""

import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from queue import SimpleQueue

import openai
import pytest
import serving
from serving import KEY, MARKUP, TOOLS, answer_of, user

import nibbletune as nt
from nibbletune.decoding.answer import Answer
from nibbletune.decoding.engine import Engine
from nibbletune.server import limits
from nibbletune.server.access import KEY_VARIABLE, Access
from nibbletune.server.refusals import Refusal

CHAT, HI = "/v1/chat/completions", {"messages": [user("Hi")], "temperature": 0}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
UNFIT = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        (CHAT, b"{", 400, "not valid JSON"),
        (CHAT, b"[" * 9999, 400, "not valid JSON"),
        (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not valid JSON"),
        (CHAT, [], 400, "must be a JSON object"),
        (CHAT, {}, 400, "'messages' is missing"),
        (CHAT, HI | {"logprobs": True}, 400, "'logprobs' is not supported"),
        (CHAT, HI | {"max_token": 3}, 400, "Did you mean max_tokens?"),
        (CHAT, HI | {"max_tokens": 0}, 400, "'max_tokens'"),
        (CHAT, HI | {"temperature": "hot"}, 400, "'temperature'"),
        (CHAT, HI | {"n": limits.ANSWERS + 1}, 400, "'n'"),
        (CHAT, HI | {"stop": ["a", 1]}, 400, "'stop.1'"),
        (CHAT, HI | {"tool_choice": "required"}, 400, "that 'tools' lacks"),
        (CHAT, HI | {"tool_choice": {"type": "function"}}, 400, "'tool_choice.function' is"),
        (CHAT, HI | {"tools": [{"type": "custom"}]}, 400, "type 'function'"),
        (CHAT, HI | {"tools": [{"function": {"name": 1}}]}, 400, "text as its name"),
        (CHAT, HI | {"tools": TOOLS, "model": "base"}, 400, "drops the tools"),
        (CHAT, HI | {"tools": TOOLS, "response_format": UNFIT}, 400, "rule out every call"),
        (CHAT, HI | {"response_format": UNFIT, "stream": True}, 400, "cannot be followed"),
        (CHAT, {"messages": [user([IMAGE])]}, 400, "not 'image_url'"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, "the role 'king'"),
        (CHAT, {"messages": [{"role": "system", "content": "a"}]}, 400, "last message"),
        (CHAT, {"messages": [user("x" * 500)]}, 400, "tokens, and the model takes 512"),
        (CHAT, {"messages": [user("x" * 10**6)]}, 400, "characters, and the model takes 512"),
        (CHAT, None, 405, "no GET"),
        ("/v1/completions", {"prompt": ""}, 400, "empty"),
        ("/v1/completions", {"prompt": [5, 10**6]}, 400, "does not have"),
        ("/v1/completions", {"prompt": ["a"] * 11, "n": 3}, 400, "at most 32"),
        ("/v1/embeddings", {"input": "a"}, 400, "gives no vectors"),
        ("/predict", [{"prompt": "a"}, {}], 400, "row 2: "),
        ("/predict", {"prompt": "a", "prediction": 1}, 400, "already has 'prediction'"),
        ("/v1/responses", {}, 404, "no POST /v1/responses"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(server, path, body, status, said):
    found, error = server.ask(path, body)
    assert found == status and said in error["message"], error


def test_parameters_that_change_nothing_are_taken(server):
    idle = {"user": "me", "logprobs": False, "logit_bias": {}, "stop": None, "audio": None}
    assert server.ask(CHAT, HI | idle)[1]["choices"][0]["message"]["content"] == MARKUP


def test_a_body_is_refused_once_it_is_too_large_or_too_slow(server, monkeypatch):
    assert server.ask(CHAT, b"", **{"Content-Length": str(limits.BODY_BYTES + 1)})[0] == 413
    assert server.ask(CHAT, iter([b" " * limits.BODY_BYTES, b"{}"]))[0] == 413  # in chunks
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    assert server.ask(CHAT, b"{", **{"Content-Length": "2"})[0] == 408


def test_only_the_page_and_the_health_check_need_no_key(server):
    posts = [CHAT, "/v1/completions", "/v1/embeddings", "/predict", "/predict/"]
    for given in ("", "Bearer wrong", "Bearer é", KEY):
        for path, body in [("/v1/models", None), *((path, HI) for path in posts)]:
            status, error = server.ask(path, body, Authorization=given)
            assert (status, error["code"]) == (401, "invalid_api_key")
    assert server.ask("/health", Authorization="")[0] == 200
    assert server.ask("/v1/models", Host="models.example")[0] == 200


def test_without_a_key_other_sites_are_refused(llama):
    with serving.running(llama) as server:
        port = server.url.rpartition(":")[2]
        for host in ("localhost", f"127.0.0.1:{port}", f"[::1]:{port}"):
            assert server.ask("/v1/models", Host=host, Origin=f"http://{host}")[0] == 200
        for host in ("site.example", f"localhost.site.example:{port}", "127.0.0.1.example"):
            assert server.ask("/v1/models", Host=host)[0] == 403
        for origin in ("http://site.example", "null", "http://127.0.0.1:1"):
            assert server.ask(CHAT, HI, Origin=origin)[0] == 403


def test_listening_beyond_loopback_needs_a_key_or_the_flag(call, monkeypatch, caplog):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    status, _, said = call("serve", "no/model", "--host", "0.0.0.0")
    assert status == 1 and "--allow-no-key" in said
    Access.of("0.0.0.0", None, allow_no_key=True).check({"host": "models.example"})
    assert "anyone who can reach" in caplog.text
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    access = Access.of("0.0.0.0", None, allow_no_key=False)
    access.check({"authorization": f"Bearer {KEY}"})
    with pytest.raises(Refusal):
        access.check({})
    with pytest.raises(nt.NibbletuneError, match="API key must"):
        nt.serve("no/model", api_key="")


def test_a_taken_port_is_found_before_the_model(call):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, said = call("serve", "no/model", "--port", taken.getsockname()[1])
    assert status == 1 and "Choose another --port" in said


@pytest.fixture
def stalled(monkeypatch):
    """The engine takes answers, and writes nothing until the event is set."""
    added, going, add, step = SimpleQueue(), threading.Event(), Engine.add, Engine.step
    monkeypatch.setattr(Engine, "add", lambda self, answer: [add(self, answer), added.put(answer)])
    monkeypatch.setattr(Engine, "step", lambda self: going.wait(0.001) and step(self))
    yield lambda: added.get(timeout=60), going
    going.set()


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, HI), (CHAT, HI | {"stream": True}), ("/predict", {"prompt": "Hi"})]
)
def test_a_full_server_refuses_until_a_client_leaves(server, stalled, monkeypatch, path, body):
    next_answer, going = stalled
    monkeypatch.setattr(limits, "REQUESTS", 2)
    leaving, given_up = server.send(path, body), next_answer()
    staying, _ = server.send(CHAT, HI), next_answer()
    status, error = server.ask(CHAT, HI)
    assert (status, error["code"]) == (503, "server_busy")
    leaving.close()
    wait_until(lambda: server.ask(CHAT, {})[0] == 400)
    going.set()
    assert answer_of(staying)[1]["choices"][0]["message"]["content"] == MARKUP
    assert (given_up.end, given_up.tokens) == ("cancelled", [])


def test_a_failure_harms_no_other_request_and_tells_nothing(server, stalled, monkeypatch, caplog):
    next_answer, going = stalled
    extend = Answer._extend

    def failing(self, logits):
        if self.limit == 13 and len(self.tokens) == 3:
            raise OSError("/a/private/path")
        return extend(self, logits)

    monkeypatch.setattr(Answer, "_extend", failing)
    sound, doomed = server.send(CHAT, HI), server.send(CHAT, HI | {"max_tokens": 13})
    stream = server.chat("Hi", max_tokens=13, stream=True)
    for _ in range(3):
        next_answer()
    going.set()
    status, error = answer_of(doomed)
    assert status == 500 and "private" not in error["message"] and "private" in caplog.text
    with pytest.raises(openai.APIError, match="failed to answer"):
        list(stream)
    assert answer_of(sound)[1]["choices"][0]["message"]["content"] == MARKUP


def test_stopping_answers_those_who_wait(llama, stalled):
    with serving.running(llama) as server:
        waiting, _ = server.send(CHAT, HI), stalled[0]()
    status, error = answer_of(waiting)
    assert (status, error["code"]) == (503, "server_stopping")


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_the_command_ends_quietly_on_a_signal(llama, sent, status):
    command = [sys.executable, "-m", "nibbletune", "serve", llama, "--port", "0"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        next(line for line in process.stderr if "/v1" in line)
        process.send_signal(sent)
        assert (process.stderr.read(), process.wait()) == ("", status)
