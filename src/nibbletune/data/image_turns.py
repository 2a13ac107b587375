"""Images in a conversation. A turn lists its own under "images", and marks where each stands."""

from collections.abc import Callable, Sequence
from typing import Any

from nibbletune.data.columns import key_of
from nibbletune.data.media import Media
from nibbletune.errors import NibbletuneError

IMAGE = "\U0010fffa"  # private use, so no text has it
MOST_IMAGES = 64  # of a conversation
PARTS = ("image", "image_url", "input_image")

_TAG = "<image>"  # as LLaVA's data sets mark the place
_SOURCES = ("image", "image_url", "url", "path")

Turn = dict[str, Any]
Opener = Callable[[Any], Media | None]


def marked(content: list[Any], opener: Opener) -> tuple[list[Any], list[Media | None]]:
    """With a mark for each image part. None stands for an image that the row gives elsewhere."""
    parts, images = list[Any](), list[Media | None]()
    for part in content:
        fields = {key_of(key): part[key] for key in part} if isinstance(part, dict) else {}
        if key_of(fields.get("type")) not in PARTS:
            parts.append(part)
            continue
        inline = fields.get("base64") and f"data:;base64,{str(fields['base64']).split(',')[-1]}"
        images.append(opener(next(filter(None, map(fields.get, _SOURCES)), inline)))
        parts.append(IMAGE)
    return parts, images


def with_images(turns: Sequence[Turn], given: Sequence[Media]) -> list[Turn]:
    """`given` go where the turns mark a place, or else at the start of the user's first."""
    turns = [dict(turn) for turn in turns]
    asking = [turn for turn in turns if turn["role"] == "user"]
    if given and not any(None in turn.get("images", ()) for turn in turns):
        tagged = [turn for turn in asking if _TAG in turn["content"] and "images" not in turn]
        for turn in tagged:
            turn["images"] = [None] * turn["content"].count(_TAG)
            turn["content"] = turn["content"].replace(_TAG, IMAGE)
        for turn in () if tagged else asking[:1]:
            turn["images"] = [*[None] * len(given), *turn.get("images", ())]
            turn["content"] = IMAGE * len(given) + turn["content"]
    places = sum(turn.get("images", []).count(None) for turn in turns)
    if places != len(given):
        raise NibbletuneError(
            f"the conversation has a place for {places} images, and {len(given)} are given."
        )
    waiting = iter(given)
    for turn in (turn for turn in turns if "images" in turn):
        if turn["role"] == "assistant":
            raise NibbletuneError("an answer holds an image, and the model can only write text.")
        turn["images"] = [image or next(waiting) for image in turn["images"]]
    if len(images_in(turns)) > MOST_IMAGES:
        raise NibbletuneError(f"the conversation is over the limit of {MOST_IMAGES} images.")
    return turns


def images_in(turns: Sequence[Turn]) -> list[Media]:
    return [image for turn in turns for image in turn.get("images", ())]


def as_parts(turn: Turn) -> Turn:
    """As a chat template takes a turn with images."""
    if "images" not in turn or not isinstance(turn["content"], str):
        return turn
    parts = list[dict[str, str]]()
    for text in turn["content"].split(IMAGE):
        parts += [*[{"type": "text", "text": text}] * bool(text), {"type": "image"}]
    return {key: turn[key] for key in turn if key != "images"} | {"content": parts[:-1]}
