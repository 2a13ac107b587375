"""The columns that each task looks for, given the names that the user chose.

They are apart from the tasks so that a file's header can be checked before torch is imported.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from nibbletune.data.columns import CAPTIONS, Columns, Shape, key_of
from nibbletune.data.media import Kind
from nibbletune.errors import NibbletuneError

TEXTS = ("text", "sentence", "texts", "sentences")
_TEXT_PAIRS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
)
_LABELS = ("label", "labels")
_CLASS = ("category", "class", "intent", "sentiment", "topic", "target", "rating", "stars")
_CLASSES = ("categories", "classes", "intents", "topics", "tags")
SCORES = ("score", "scores", "value", "price", "similarity")

WORDS = ("tokens", "words", "text", "sentence")
_TAGS = ("tags", "ner_tags", "labels", "label", "ner")
_OTHER_TAGS = ("pos_tags", "chunk_tags", "upos")

_ANCHORS = ("anchor", "query", "question")
_MATCHES = (
    *((anchor, "positive") for anchor in _ANCHORS),
    ("query", "document"),
    ("query", "passage"),
    ("query", "answer"),
    ("question", "answer"),
)
_NEGATIVE = "negative"

# The columns of a prompt. Those of one entry are joined by an empty line.
_PROMPTS = (
    ("prompt",),
    ("instruction", "input"),
    ("instruction", "context"),
    ("instruction",),
    ("question", "context"),
    *((name,) for name in ("question", "source", "input", "text", "article", "document")),
    *((name,) for name in ("prompts", "instructions", "questions", "inputs")),
)
_ANSWERS = ("completion", "output", "response", "answer", "target", "summary", "highlights")
_TRANSCRIPTS = ("transcription", "transcript", "sentence", "text", "normalized_text", "caption")


def text_columns(
    given: Columns, answers: Collection[str], guesses: Collection[str], *, legacy: bool = False
) -> Columns:
    """`answers` are the usual names of the value's column, and `guesses` the less certain ones."""
    hint = "Name other columns with --text-column and --label-column, and --pair-column for a pair."
    inputs: list[Shape] = [(text,) for text in ([given.text] if given.text else TEXTS)]
    if given.pair:
        inputs = [(text, given.pair) for (text,) in inputs]
    elif not (given.text or legacy):
        inputs = [*_TEXT_PAIRS, *inputs]
    if given.label and given.label != "label":
        return given.with_fields(inputs, [given.label], hint)
    return given.with_fields(inputs, answers, hint, () if given.label else guesses)


def causal_lm(given: Columns) -> Columns:
    if given.label or given.pair:
        flag = "--label-column" if given.label else "--pair-column"
        raise NibbletuneError(f"{flag} is for a classifier (train --task classify).")
    return given


def classify(given: Columns, *, legacy: bool = False) -> Columns:
    return text_columns(given, _LABELS, _CLASS + _CLASSES, legacy=legacy)


def regress(given: Columns) -> Columns:
    return text_columns(given, _LABELS, (*SCORES, "target", "rating", "stars"))


def tag(given: Columns) -> Columns:
    hint = "Name the columns of words and of tags with --text-column and --label-column."
    words = [(name,) for name in ([given.text] if given.text else WORDS)]
    if given.label:
        return given.with_fields(words, [given.label], hint)
    return given.with_fields(words, _TAGS, hint, _OTHER_TAGS)


def embed(given: Columns) -> Columns:
    hint = "Name the anchor's column with --text-column, and the positive's with --pair-column."
    first, second = given.text or given.prompt, given.pair or given.completion
    if given.predicting:
        names = [first] if first else [*TEXTS, *_ANCHORS, "document", "passage"]
        return given.with_fields([(name,) for name in names], (), hint)
    pairs = [(key_of(first or anchor), key_of(second or other)) for anchor, other in _MATCHES]
    shapes = (shape for pair in pairs for shape in ((*pair, _NEGATIVE), pair))
    return replace(given, fields=tuple(dict.fromkeys(shapes)), hint=hint)


def seq2seq(given: Columns) -> Columns:
    hint = "Name other columns with --prompt-column and --completion-column."
    if given.messages or given.pair:
        raise NibbletuneError(f"An encoder-decoder takes one prompt and one answer. {hint}")
    prompt, answer = given.prompt or given.text, given.completion or given.label
    answers = [answer] if answer else [*_ANSWERS, *(f"{name}s" for name in _ANSWERS)]
    return given.with_fields([(prompt,)] if prompt else _PROMPTS, answers, hint)


def classify_media(given: Columns, kind: Kind) -> Columns:
    hint = "Give a folder for each class, or name columns with --media-column and --label-column."
    if given.label:
        return _media_with(given, kind, [given.label], hint)
    return _media_with(given, kind, _LABELS, hint, _CLASS + _CLASSES)


def transcribe(given: Columns) -> Columns:
    hint = "Name the columns of sounds and of their words with --media-column and --text-column."
    named = given.text or given.completion or given.label
    return _media_with(given, "sound", [named] if named else _TRANSCRIPTS, hint)


def text_to_image(given: Columns) -> Columns:
    """A row may lack its caption, which --prompt then gives."""
    named = given.text or given.prompt
    captions = [named] if named else [*CAPTIONS, "prompt"]
    if given.predicting:
        hint = "Name the column of prompts with --prompt-column."
        return given.with_fields([(name,) for name in captions], (), hint)
    hint = "Name the columns of images and of captions with --media-column and --text-column."
    found = _media_with(given, "image", captions, hint)
    alone = () if named else tuple((name,) for name in found.media_names)
    return replace(found, fields=(*found.fields, *alone))


def _media_with(
    given: Columns, kind: Kind, answers: Collection[str], hint: str, guesses: Collection[str] = ()
) -> Columns:
    given = replace(given, media_kind=kind)
    if not given.media_names:
        raise NibbletuneError(f"This task needs a column of {kind}s. Leave --media-column out.")
    return given.with_fields([(name,) for name in given.media_names], answers, hint, guesses)


def suits_no_task(model: str, why_not_classify: object) -> NibbletuneError:
    return NibbletuneError(
        f"{model} is not a causal language model, and the data suits none of its tasks. "
        f"To classify: {why_not_classify}"
    )


BY_TASK: dict[str, Callable[[Columns], Columns]] = {
    "causal-lm": causal_lm,
    "classify": classify,
    "regress": regress,
    "tag": tag,
    "embed": embed,
    "seq2seq": seq2seq,
}
