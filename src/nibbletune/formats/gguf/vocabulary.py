"""A tokenizer as GGUF keys. llama.cpp has its own code for each kind, so the kind must be known."""

import json
import re
from typing import Any, NamedTuple

from gguf import TokenType

from nibbletune.errors import log

_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_REST_WITH_SLASH = _REST.replace(r"[\r\n]*", r"[\r\n/]*")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_REST_WITHOUT_MARKS = _REST.replace(r"\p{L}", r"\p{L}\p{M}")
# llama.cpp's names for how a text is cut before merging.
CUTS = {
    "gpt-2": ("words",),
    "smollm": ("digits", "words"),
    "llama-bpe": (_WORDS + r"\p{N}{1,3}" + _REST,),
    "dbrx": (_WORDS + r"\p{N}{1,3}" + _REST,),
    "qwen2": (_WORDS + r"\p{N}" + _REST,),
    "qwen35": (rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}{_REST_WITHOUT_MARKS}",),
    "tekken": ("|".join([*_CASED, r"\p{N}"]) + _REST_WITH_SLASH,),
    "gpt-4o": (f"{_ENDINGS}?|".join([*_CASED, r"\p{N}{1,3}"]) + _REST_WITH_SLASH,),
}
TAKE_WHOLE_WORDS = ("llama-bpe", "tekken")  # if the vocabulary has them, with no merging
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Words(NamedTuple):
    tokenizer: Any
    stops: list[int]


def unknown_in(tokenizer: Any) -> str | None:
    stored = _stored(tokenizer) if tokenizer.is_fast else {"model": {"type": None}}
    if stored["model"]["type"] == "BPE" and (_is_sentencepiece(stored) or _name_of_cuts(stored)):
        return None
    return "this kind of tokenizer"


def strips_after_special_tokens(name: object) -> bool:
    """llama.cpp drops the spaces there, as Phi-3 does, if the model's name says that it is one."""
    return bool(re.search("phi-?3", str(name).lower()))


def add(writer: Any, given: Words, config: Any) -> None:
    (tokenizer, stops), size, kinds = given, config.vocab_size, TokenType
    stored = _stored(tokenizer)
    words, added = stored["model"]["vocab"], stored["added_tokens"]
    entries = [(f"[PAD{index}]", kinds.UNUSED) for index in range(size)]
    known = {index: (word, kinds.NORMAL) for word, index in words.items()}
    for token in added:
        kind = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        known[token["id"]] = token["content"], kind
    for index, (word, kind) in known.items():
        if index < size:  # a token without an embedding cannot be used
            is_byte = _is_sentencepiece(stored) and _BYTE.fullmatch(word)
            entries[index] = word, kinds.BYTE if is_byte else kind
    writer.add_token_list([word for word, _ in entries])
    writer.add_token_types([kind for _, kind in entries])

    # Never a name that the user chose, since llama.cpp's tokenizer goes by it.
    has_all = {"</s>", "<unk>", "<s>", "<|endoftext|>"} <= {word for word, _ in entries}
    strips = has_all and any(token["rstrip"] for token in added)
    writer.add_name("phi3 fine-tune" if strips else "fine-tune")

    merges = stored["model"]["merges"]
    if _is_sentencepiece(stored) and config.model_type == "gemma4_text":
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_add_space_prefix(False)
    elif _is_sentencepiece(stored):
        writer.add_tokenizer_model("llama")
        # It joins the pair whose result scores highest, so the earliest merge must.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(word, len(merges))) for word, _ in entries])
        writer.add_add_space_prefix(_adds_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_name_of_cuts(stored))
        # llama.cpp insists on a merge, and no byte is written as this character.
        writer.add_token_merges([" ".join(pair) for pair in merges or ["▁▁"]])

    for role in ("bos", "eos", "unk", "pad"):
        index = getattr(tokenizer, f"{role}_token_id")
        if index is not None and index < size:
            getattr(writer, f"add_{role}_token_id")(index)
    if others := [token for token in stops if token != tokenizer.eos_token_id]:
        writer.add_eot_token_id(others[-1])
    if len(others) > 1:
        writer.add_eom_token_id(others[-2])
    writer.add_add_bos_token(adds_bos(tokenizer))
    writer.add_add_eos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def _adds_space(tokenizer: Any) -> bool:
    """llama.cpp has one flag for the start of a text and for what follows a special token."""
    at_start = bool(tokenizer.tokenize("a")[0].startswith("▁"))
    if not (tokenizer.chat_template and tokenizer.eos_token):
        return at_start
    later = bool(tokenizer.tokenize(f"{tokenizer.eos_token}a")[1].startswith("▁"))
    if later != at_start and not _opening(tokenizer).startswith(tuple(tokenizer.get_added_vocab())):
        log.warning("llama.cpp will cut the first word of a chat otherwise than training did.")
    return later


def _opening(tokenizer: Any) -> str:
    return str(tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False))


def adds_bos(tokenizer: Any) -> bool:
    """As in training, where a template alone decides."""
    if not tokenizer.chat_template:
        return bool(tokenizer("a").input_ids[0] == tokenizer.bos_token_id)
    named = "bos_token" in tokenizer.get_chat_template()
    return named and _opening(tokenizer).startswith(str(tokenizer.bos_token))


def _stored(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _is_sentencepiece(stored: dict[str, Any]) -> bool:
    return bool(stored["model"].get("byte_fallback"))


def _name_of_cuts(stored: dict[str, Any]) -> str | None:
    names = [name for name in CUTS if CUTS[name] == _cuts(stored)]
    takes_whole = bool(stored["model"].get("ignore_merges"))
    return max(names, key=lambda name: (name in TAKE_WHOLE_WORDS) == takes_whole, default=None)


def _cuts(stored: dict[str, Any]) -> tuple[str, ...]:
    whole, cuts = stored["pre_tokenizer"] or {"type": "none"}, []
    for step in whole.get("pretokenizers", [whole]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            cuts += ["words"] * step["use_regex"]
        elif step["type"] == "Digits" and step["individual_digits"]:
            cuts.append("digits")
        else:
            cuts.append(step.get("pattern", {}).get("Regex", "other"))
    return tuple(cuts)
