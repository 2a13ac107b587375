"""A Modelfile, with the chat template written again in Go's template language."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nibbletune.errors import NibbletuneError, log
from nibbletune.formats import descriptions, file_names
from nibbletune.formats.gguf import vocabulary
from nibbletune.formats.prompting import TOKENIZER_KEY, Prompting

PromptFor = Callable[..., str]  # of a history, and perhaps tools

_CONTENT, _SYSTEM = "\U0010fffd", "\U0010fffc"  # private use, so no template writes them
_IS_LAST = "eq (len (slice $.Messages $i)) 1"
_TOOL = {"name": _SYSTEM, "description": "", "parameters": {"type": "object", "properties": {}}}


class _Pieces(NamedTuple):
    """What a template writes around the turns of a prompt."""

    opening: str
    after_question: str
    after_answer: str
    before_last: str  # some write the system prompt here, and only here
    after_last: str  # some open a thought here, and only here

    def around(self, questions: int) -> str:
        earlier = _CONTENT + self.after_question + _CONTENT + self.after_answer
        last = self.before_last + _CONTENT + self.after_last
        return self.opening + earlier * (questions - 1) + last


def modelfile(
    tokenizer: Any, stops: list[int], taught: Prompting, prompt_for: PromptFor, base: str = ""
) -> str:
    """With the path of a `base`, it is for an adapter."""
    if '"' in base or not base.isprintable():
        raise NibbletuneError(f"A Modelfile cannot name {base!r}. Give that file a plainer name.")
    base = f'"{base}"' if " " in base else base
    lines = [f"# {descriptions.MARK}", f"FROM {base or f'./{file_names.GGUF_MODEL}'}"]
    lines += [f"ADAPTER ./{file_names.GGUF_ADAPTER}"] * bool(base)
    template: str | None = "{{ .Prompt }}" + _go_text(taught.separator or "")
    # The Modelfile's own strings have no escapes, so another system prompt goes into the template.
    system = taught.system or ""
    is_quotable = '""' not in f'"{system}"' and system.replace("\n", "").isprintable()
    if tokenizer.chat_template:
        bos = tokenizer.bos_token if vocabulary.adds_bos(tokenizer) else ""

        def ask(*arguments: Any) -> str:
            with suppress(NibbletuneError):
                return prompt_for(*arguments).removeprefix(bos)
            return ""

        template = _go_template(ask, "" if is_quotable else system)
        if not template:
            log.warning(
                "The chat template has no simple form for Ollama. Add one to the Modelfile."
            )
        elif limits := list(_limits(ask)):
            note = f"Unlike the chat template, the Modelfile's does not {', nor '.join(limits)}."
            log.warning(f"{note} For that, use llama.cpp.")
            lines.append(f"# {note}")
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    if is_quotable:
        lines.append(f'SYSTEM """{system}"""')
    words = (word for word in tokenizer.convert_ids_to_tokens(stops) if word)
    # Others cannot be quoted there. The GGUF file marks the end tokens too.
    lines += [f'PARAMETER stop "{word}"' for word in words if re.fullmatch(r'[^"\s]+', word)]
    lines.append("PARAMETER repeat_penalty 1")  # or a temperature of 0 would not be greedy
    if not base and (copy := tokenizer.init_kwargs.get(TOKENIZER_KEY)):
        lines.append(f"# {TOKENIZER_KEY} {json.dumps(copy)}")
    return "\n".join(lines) + "\n"


def prompting_beside(model: Path) -> Any:
    """How a merged model was asked in training, if the Modelfile that came with it says."""
    file, start = model.with_name(descriptions.MODELFILE), f"# {TOKENIZER_KEY} "
    if model.name != file_names.GGUF_MODEL or not file.is_file():
        return None
    last = file.read_text(encoding="utf-8", errors="replace").rpartition(f"\n{start}")
    with suppress(ValueError):
        return json.loads(last[2].partition("\n")[0]) if last[1] else None
    return None


def _go_template(ask: PromptFor, default_system: str) -> str | None:
    plain, with_system = _pieces(ask, system=False), _pieces(ask, system=True)
    if not plain or (not with_system and _SYSTEM in ask(_history(1, system=True))):
        return None
    if with_system and default_system:
        plain = _Pieces(*(piece.replace(_SYSTEM, default_system) for piece in with_system))
    opening, after_question, after_answer, before_last, after_last = (
        _either("$.System", _go_text(given).replace(_SYSTEM, "{{ $.System }}"), _go_text(usual))
        for given, usual in zip(with_system or plain, plain, strict=True)
    )
    question = _either(_IS_LAST, before_last, "") + "{{ .Content }}"
    question += _either(_IS_LAST, after_last, after_question)
    loop = "range $i, $_ := .Messages" if _IS_LAST in question else "range .Messages"
    return (
        f'{opening}{{{{ {loop} }}}}{{{{ if eq .Role "user" }}}}{question}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_answer}'
        "{{ end }}{{ end }}"
    )


def _pieces(ask: PromptFor, *, system: bool) -> _Pieces | None:
    """None unless they give the template's own prompt for short and long histories."""
    prompts = {questions: ask(_history(questions, system=system)) for questions in (1, 2, 3, 4)}
    parts = prompts[3].split(_CONTENT)
    if len(parts) != 6:
        return None
    opening, after_question, after_answer, _, last, after_last = parts
    pieces = _Pieces(
        opening, after_question, after_answer, last.removeprefix(after_answer), after_last
    )
    return pieces if all(pieces.around(n) == prompt for n, prompt in prompts.items()) else None


def _history(questions: int, *, system: bool = False, **answer: str) -> list[dict[str, str]]:
    asked, answered = ({"role": role, "content": _CONTENT} for role in ("user", "assistant"))
    opening = [{"role": "system", "content": _SYSTEM}] * system
    return [*opening, *[asked, answered | answer] * (questions - 1), asked]


def _limits(ask: PromptFor) -> Iterator[str]:
    """Ollama's templates have no functions that could change a text."""
    thought, spaced = f"<think>\n{_SYSTEM}\n</think>\n\n{_CONTENT}", f" {_CONTENT}\n"
    calling = _history(2, content="")
    calling[1]["tool_calls"] = [{"function": {"name": _SYSTEM, "arguments": {}}}]  # type: ignore[assignment]
    if _SYSTEM in ask(_history(1), [{"type": "function", "function": _TOOL}]) + ask(calling):
        yield "write tools and their calls"
    shows_reasoning = ask(_history(2, reasoning_content=_SYSTEM)) not in ("", ask(_history(2)))
    if shows_reasoning or thought not in ask(_history(2, content=thought)):
        yield "rewrite the thoughts in earlier answers"
    padded = [turn | {"content": spaced} for turn in _history(2)]
    if ask(padded).count(spaced) < len(padded):
        yield "trim the spaces around a message"


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return f"{{{{ if {condition} }}}}{then}{'{{ else }}' * bool(otherwise)}{otherwise}{{{{ end }}}}"


def _go_text(text: str) -> str:
    """As Go strings, so that no text can end the template or act in it."""
    return _SYSTEM.join(
        f'{{{{ "{"".join(map(_go_character, part))}" }}}}' if part else ""
        for part in text.split(_SYSTEM)
    )


def _go_character(character: str) -> str:
    """No quote stays one, since three in a row would end the Modelfile's own string."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    usual = character if character.isprintable() else rf"\U{ord(character):08x}"
    return escapes.get(character, usual)
