import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from nibbletune.cli import shared
from nibbletune.errors import NibbletuneError, log
from nibbletune.progress import say


def command(
    model: shared.Model,
    prompt: Annotated[str | None, Option(help="The first turn; with --json, the only one.")] = None,
    image: shared.Images = None,
    image_size: shared.ImageSize = None,
    system: shared.System = None,
    tools: shared.Tools = None,
    max_new_tokens: shared.MaxNewTokens = 256,
    temperature: shared.Temperature = 0.0,
    seed: shared.Seed = None,
    top_p: shared.TopP = None,
    top_k: shared.TopK = None,
    min_p: shared.MinP = None,
    repetition_penalty: shared.RepetitionPenalty = None,
    stop: shared.Stop = None,
    json_schema: shared.JsonSchema = None,
    matmul: shared.Matmul = "auto",
    quant: shared.Quant = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    as_json: shared.Json = False,
) -> None:
    """Talk to a model, one turn for each line of input."""
    from nibbletune.decoding.style import Style
    from nibbletune.jobs.generate import Dialogue, Generation

    style = Style.of(
        max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        json_schema=json_schema,
        matmul=matmul,
    )
    dialogue = Dialogue(model, system, tools, style, quant, device, dtype, image_size)
    dialogue.show(image or ())
    if not dialogue.remembers:
        log.warning("The model has no chat template, so it continues each line by itself.")
    at_keyboard = not as_json and sys.stdin.isatty() and sys.stdout.isatty()
    if at_keyboard:
        _ = dialogue.engine  # wait now, not after the first line
        say("/clear forgets the conversation, Ctrl-C stops an answer, and /exit ends.")
        if dialogue.sees:
            say("/image FILE shows the model a picture with your next line.")

    last = Generation("", 0, 0.0)
    for line in [prompt] if prompt and as_json else _lines(prompt, at_keyboard=at_keyboard):
        if line.strip() == "/clear":
            dialogue.turns.clear()
            continue
        try:
            if dialogue.sees and line.startswith("/image "):  # a terminal quotes a dropped file
                dialogue.show([Path(line.removeprefix("/image").strip().strip("'\"")).expanduser()])
            else:
                last = dialogue.answer(line, None if as_json else shared.show)
        except (KeyboardInterrupt, NibbletuneError) as error:
            if not at_keyboard:
                raise
            say(f"\n{error}".rstrip(" "))
    if as_json:
        print(json.dumps(asdict(last) | {"messages": dialogue.turns_as_json()}))


def _lines(first: str | None, *, at_keyboard: bool) -> Iterator[str]:
    if first:
        yield first
    if at_keyboard:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing)
    with suppress(EOFError):
        while (line := input("> " * at_keyboard)).strip() != "/exit":
            if line.strip():
                yield line
