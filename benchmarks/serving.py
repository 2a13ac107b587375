"""Many clients at once, of which some leave early and some send bad requests.

Every answer must equal the one that the same request got alone, and memory must stay flat. Flags
that are not listed here, such as --matmul, go to `nibbletune serve`.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from statistics import median
from threading import Thread

import psutil

import nibbletune

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = Path(__file__).parents[1] / "examples" / "demo" / "facts.jsonl"
CHAT = "/v1/chat/completions"
TOPICS = ["tides", "bread", "chess", "glaciers", "violins", "bees"]
SYSTEM = "You answer questions for the visitors of a small museum, in plain and friendly words."
LEAVING, BAD = 0.2, 0.15  # shares of the requests
MOST_GROWTH = 0.03  # of memory, from the second fifth of the time to the last
BAD_REQUESTS = [
    (b'{"messages": [', 400),
    (b'{"messages": []}', 400),
    (b'{"messages": [{"role": "user", "content": "a"}], "logprobs": true}', 400),
    (b'{"messages": [{"role": "user", "content": "a"}], "model": "none"}', 404),
    (b'{"messages": [{"role": "user", "content": "%s"}]}' % (b"a " * 10**5), 400),
    (b" " * 3 * 2**20, 413),
]


def requests_for(models: list[str]) -> list[dict]:
    """Greedy and seeded, short and long, with a shared beginning and without."""
    requests = []
    for place, topic in enumerate(TOPICS):
        asking = [{"role": "user", "content": f"Tell me about {topic}."}]
        told = [{"role": "system", "content": SYSTEM}, *asking]
        for model in models:
            common = {"model": model, "max_tokens": 8 + 8 * place}
            requests.append(common | {"messages": asking, "temperature": 0, "stop": "\n\n"})
            requests.append(common | {"messages": told, "seed": place, "n": 1 + place % 2})
    return requests


@contextmanager
def server(model: str, flags: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "nibbletune", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"http://(\S+)/v1", line):
                    break
            else:
                sys.exit("The server did not start.")
            Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield found[1], psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


def sent(address: str, path: str, body: bytes | dict | None = None) -> closing[HTTPConnection]:
    connection = HTTPConnection(address, timeout=300)
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("POST" if body else "GET", path, body)
    return closing(connection)


def answer(address: str, request: dict, *, stream: bool) -> tuple[list[list[str]], int]:
    """Each choice's text and finish reason, and the number of tokens."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with sent(address, CHAT, request | options) as connection:
        text = connection.getresponse().read().decode()
    events = text.removesuffix("\n\ndata: [DONE]\n\n").split("\n\n")
    parts = [json.loads(event.removeprefix("data: ")) for event in events]
    choices = [["", ""] for _ in range(request.get("n", 1))]
    for choice in (choice for part in parts for choice in part["choices"]):
        choices[choice["index"]][0] += choice["delta" if stream else "message"].get("content", "")
        choices[choice["index"]][1] += choice["finish_reason"] or ""
    return choices, parts[-1]["usage"]["completion_tokens"]


def client(address: str, cases: list[tuple[dict, tuple]], seed: int, end: float) -> Counter[str]:
    chance, tally = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        (request, alone), kind, stream = (
            chance.choice(cases),
            chance.random(),
            chance.random() < 0.5,
        )
        try:
            if kind < LEAVING:
                with sent(address, CHAT, request | {"stream": stream, "max_tokens": 2000}):
                    time.sleep(chance.random() * 2)
                tally["left early"] += 1
            elif kind < LEAVING + BAD:
                body, status = chance.choice(BAD_REQUESTS)
                with sent(address, CHAT, body) as connection:
                    response = connection.getresponse()
                    is_right = response.status == status and "error" in json.load(response)
                tally["refused" if is_right else "wrong"] += 1
            else:
                found = answer(address, request, stream=stream)
                tally.update({"right" if found == alone else "wrong": 1, "tokens": found[1]})
                if found != alone:
                    print(f"wrong: {request}\n  alone: {alone}\n  now:   {found}", flush=True)
        except (OSError, HTTPException, ValueError, KeyError) as error:
            print(f"lost: {request}\n  {error!r}", flush=True)
            tally["lost"] += 1
            time.sleep(1)  # the server may be gone
    return tally


def measure(address: str, process: psutil.Process, clients: int, seconds: float) -> bool:
    with sent(address, "/v1/models") as connection:
        models = [model["id"] for model in json.load(connection.getresponse())["data"]]
    cases = [(each, answer(address, each, stream=False)) for each in requests_for(models)]
    start, memory = time.monotonic(), []
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, address, cases, n, start + seconds) for n in range(clients)]
        while time.monotonic() < start + seconds:
            wait(running, seconds / 100)
            memory.append(process.memory_info().rss / 2**20)
    tally = sum((each.result() for each in running), Counter[str]())
    pace, size = tally["tokens"] / (time.monotonic() - start), len(memory) // 5
    fifths = [median(memory[part * size : (part + 1) * size]) for part in range(5)]
    growth = fifths[-1] / fifths[1] - 1
    kinds = ("right", "wrong", "lost", "left early", "refused")
    print(f"{clients} clients for {seconds:.0f} s:", ", ".join(f"{tally[k]} {k}" for k in kinds))
    print(f"{pace:.0f} tokens/s in the answers that were waited for")
    print("Memory in each fifth:", *(f"{each:,.0f}" for each in fifths), f"MB ({growth:+.1%})")
    return tally["right"] > 0 and not (tally["wrong"] or tally["lost"]) and growth < MOST_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help=f"by default, a short run on {BASE}")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=300)
    options, flags = parser.parse_known_args()
    os.environ["NIBBLETUNE_CACHE_SIZE"] = "0"  # it is the user's
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or str(Path(folder, "run"))
        if not options.model:
            settings = {"model": BASE, "data": FACTS, "out": model, "max_steps": 4, "samples": 0}
            nibbletune.train(nibbletune.TrainConfig(**settings))
        with server(model, flags) as (address, process):
            passed = measure(address, process, options.clients, options.seconds)
    sys.exit(0 if passed else "Failed.")


if __name__ == "__main__":
    main()
