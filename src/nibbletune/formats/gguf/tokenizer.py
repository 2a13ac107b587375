"""The tokenizer that a GGUF file describes, cutting text as llama.cpp does."""

from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as cutters
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from nibbletune.errors import NibbletuneError
from nibbletune.formats import ollama
from nibbletune.formats.gguf import vocabulary
from nibbletune.formats.gguf.header import Header, Strings, damaged
from nibbletune.formats.prompting import TOKENIZER_KEY

_SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAME_CUTS = {"refact": "smollm", "starcoder": "smollm", "phi-2": "gpt-2", "pixtral": "tekken"}
_SAME_CUTS |= {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "falcon3": "llama-bpe"}
# llama.cpp takes these for special tokens, whatever the file says.
_ALWAYS_SPECIAL = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_of(header: Header) -> Any:
    try:
        return _tokenizer(header)
    except (NibbletuneError, MemoryError, OSError):
        raise
    except KeyError as error:
        raise damaged(header.path, f"it has no tokenizer.ggml.{error.args[0]}") from None
    except Exception as error:  # the tokenizers package raises the plain kind
        raise damaged(header.path, f"its tokenizer is wrong ({error})") from None


def _tokenizer(header: Header) -> Any:
    values: dict[str, Any] = {
        key.removeprefix("tokenizer.ggml."): value.read() if isinstance(value, Strings) else value
        for key, value in header.values.items()
        if key.startswith("tokenizer.ggml.")
    }
    words = values["tokens"]
    kinds = values.get("token_type", [TokenType.NORMAL] * len(words))
    while kinds[len(words) - 1] == TokenType.UNUSED:  # the embedding's spare rows
        words.pop()
    if values["model"] in ("llama", "gemma4"):
        core = _sentencepiece(values, words, kinds)
    elif values["model"] == "gpt2":
        core = _byte_level(header, values, words)
    else:
        raise NibbletuneError(
            f"{header.path} has a tokenizer of the unknown kind {values['model']}."
        )

    strips = vocabulary.strips_after_special_tokens(header.values.get("general.name", ""))
    for word, kind in zip(words, kinds, strict=False):
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or word in _ALWAYS_SPECIAL
        if special or kind == TokenType.USER_DEFINED:
            rstrip = strips and word not in _NEVER_STRIP
            core.add_tokens([AddedToken(word, rstrip=rstrip, normalized=False, special=special)])
    ids = {role: values.get(f"{name}_token_id") for role, name in _ROLES.items()}
    roles: dict[str, Any] = {
        role: index for role, index in ids.items() if index in range(len(words))
    }
    cuts = _SAME_CUTS.get(values.get("pre", ""), values.get("pre"))
    usually = values["model"] != "gpt2" or cuts in vocabulary.TAKE_WHOLE_WORDS
    if "bos" in roles and values.get("add_bos_token", usually):
        first = {"id": "bos", "ids": [roles["bos"]], "tokens": [words[roles["bos"]]]}
        core.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B:1", [first])
    taught = ollama.prompting_beside(header.path)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=header.values.get("tokenizer.chat_template"),
        name_or_path=str(header.path),
        **{f"{role}_token": words[index] for role, index in roles.items()},
        **{TOKENIZER_KEY: taught} if taught else {},
    )


def _listed_merges(values: dict[str, Any], known: dict[str, int]) -> list[tuple[str, str]]:
    pairs = ((merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in values["merges"])
    return [(a, b) for a, b in pairs if a in known and b in known and a + b in known]


def _sentencepiece(values: dict[str, Any], words: list[str], kinds: list[int]) -> Tokenizer:
    known = {word: index for index, word in enumerate(words)}
    if values["model"] == "gemma4":
        merges = _listed_merges(values, known)
    else:
        scores = zip(words, values.get("scores", [0.0] * len(words)), kinds, strict=False)
        merges = generate_merges(known, {w: s for w, s, kind in scores if kind != TokenType.BYTE})
    unknown = next((w for w, k in zip(words, kinds, strict=False) if k == TokenType.UNKNOWN), None)
    core = Tokenizer(models.BPE(known, merges, unk_token=unknown, byte_fallback=True))
    # The space goes before the text, and after each special token.
    adds_space = values.get("add_space_prefix", values["model"] == "llama")
    spaces = [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
    core.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)
    return core


def _byte_level(header: Header, values: dict[str, Any], words: list[str]) -> Tokenizer:
    name = _SAME_CUTS.get(given := values.get("pre", "default"), given)
    theirs = GGUF_PRE_TOKENIZER_SPLITS.get(name)
    if not (cuts := vocabulary.CUTS.get(name) or (isinstance(theirs, str) and (theirs,))):
        raise NibbletuneError(
            f"{header.path} cuts text into words by the rule '{name}', which nibbletune does not "
            "know. Use a newer file of the model, or its original in safetensors."
        )
    known = {word: index for index, word in enumerate(words)}
    whole = name in vocabulary.TAKE_WHOLE_WORDS
    core = Tokenizer(models.BPE(known, _listed_merges(values, known), ignore_merges=whole))
    steps = [
        cutters.Digits(individual_digits=True)
        if cut == "digits"
        else cutters.Split(Regex(cut), "isolated")
        for cut in cuts
        if cut != "words"
    ]
    last = cutters.ByteLevel(add_prefix_space=False, use_regex="words" in cuts)
    core.pre_tokenizer, core.decoder = cutters.Sequence([*steps, last]), decoders.ByteLevel()
    return core
