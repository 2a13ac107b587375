"""Conversations with images as tokens. An example's extras list the keys of its images."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from nibbletune.data.chat import QUESTION, ChatFormat, Span
from nibbletune.data.encoding import Encoder, encode_prompt
from nibbletune.data.image_turns import IMAGE, images_in, with_images
from nibbletune.data.media import Media
from nibbletune.data.media.shelf import key_for
from nibbletune.data.messages import Message, Tool
from nibbletune.data.questions import QuestionEncoder
from nibbletune.data.records import Captioned, Conversation, Record
from nibbletune.data.row_encoder import Draft, Encoded, Skip
from nibbletune.errors import NibbletuneError
from nibbletune.formats.prompting import Prompting
from nibbletune.hf.image_layout import ImageLayout, LaidOut

USUAL_PROMPT = "Describe the image."


class Expanded(NamedTuple):
    text: str
    spans: list[Span]  # those that were given, where they now are
    images: int  # that the text has
    tokens: int  # that they take


class ImageText:
    """Puts each image's tokens into a rendered conversation."""

    def __init__(self, layout: ImageLayout, tokenizer: Any, size: int | None) -> None:
        self._layout, self._tokenizer, self.size = layout, tokenizer, size
        self.image_token = layout.image_token
        self._for_blank = lru_cache(256)(self._lay_out_blank)

    def for_template(self, turns: Sequence[Message]) -> list[Message]:
        placeholder = self._layout.placeholder
        if any(placeholder in turn["content"] for turn in turns):
            raise NibbletuneError(f"the text has {placeholder} where there is no image.")
        if self._template_takes_images:
            return list(turns)
        return [
            {key: turn[key] for key in turn if key != "images"}
            | {"content": turn["content"].replace(IMAGE, self._layout.as_text)}
            for turn in turns
        ]

    def expanded(
        self, text: str, images: Sequence[Media], spans: Sequence[Span] = (), *, whole: bool = True
    ) -> Expanded:
        """Unless it is `whole`, the text may end before the last images."""
        from nibbletune.data.media.pictures import read_picture

        *before, last = text.split(placeholder := self._layout.placeholder)
        if len(before) > len(images) or (whole and len(before) < len(images)):
            raise NibbletuneError(
                f"the chat template writes {len(before)} images where there are {len(images)}. "
                "Put images only in the user's turns."
            )
        laid = [self._for_blank(read_picture(image).size) for image in images[: len(before)]]
        ends = list(accumulate(len(part) + len(placeholder) for part in before))

        def moved(at: int) -> int:
            passed = (each for each, end in zip(laid, ends, strict=True) if end <= at)
            return at + sum(len(each.text) - len(placeholder) for each in passed)

        text = "".join(part + each.text for part, each in zip(before, laid, strict=True)) + last
        spans = [(moved(start), moved(end)) for start, end in spans]
        return Expanded(text, spans, len(laid), sum(each.tokens for each in laid))

    def extras(self, images: Sequence[Media]) -> dict[str, Any]:
        return {"images": list(map(key_for, images)), "image_size": self.size}

    def prompt(self, turns: list[Message], tools: Sequence[Tool], asking: Prompting) -> list[int]:
        def expand(text: str) -> str:
            return self.expanded(text, images_in(turns)).text

        return encode_prompt(self.for_template(turns), tools, self._tokenizer, asking, expand)

    def _lay_out_blank(self, size: tuple[int, int]) -> LaidOut:
        from PIL import Image

        return lay_out(self._layout, Image.new("RGB", size), self.size)._replace(inputs={})

    @cached_property
    def _template_takes_images(self) -> bool:
        try:
            text = ChatFormat(self._tokenizer).render([QUESTION | {"content": IMAGE, "images": []}])
        except NibbletuneError:
            return False
        return text.count(self._layout.placeholder) == 1


def lay_out(layout: ImageLayout, picture: Any, size: int | None) -> LaidOut:
    from nibbletune.data.media.pictures import within

    return layout(within(picture, size) if layout.needs_shrinking(size) else picture, size)


def _asked_about(record: Captioned, prompt: str) -> list[Message]:
    return with_images([{"role": "user", "content": prompt}], record.images)


class ImageEncoder(Encoder):
    """--max-length counts the text, and the images' tokens come on top, up to the `context`."""

    def __init__(
        self, *args: Any, image_text: Callable[[], ImageText], context: int, **named: Any
    ) -> None:
        super().__init__(*args, **named)
        self._image_text, self._context = image_text, context
        self._has_images = self._uses_prompt = False
        self._images = self._image_tokens = 0

    def used(self) -> Prompting:
        prompt = self._prompting.prompt or (USUAL_PROMPT if self._uses_prompt else None)
        has_images = self._has_images or self._prompting.has_images
        return super().used().model_copy(update={"prompt": prompt, "has_images": has_images})

    def draft(self, record: Record) -> list[Draft]:
        if isinstance(record, Captioned):
            asked = _asked_about(record, self._prompting.prompt or USUAL_PROMPT)
            record = Conversation([*asked, {"role": "assistant", "content": record.text}])
            self._uses_prompt = True
        if not (isinstance(record, Conversation) and (images := images_in(record.messages))):
            return super().draft(record)
        if not self._tokenizer.chat_template:
            return super().draft(record)  # which asks for one
        writer, self._has_images = self._image_text(), True
        drafts = super().draft(Conversation(writer.for_template(record.messages), record.tools))
        for place, draft in enumerate(drafts):
            whole = place == len(drafts) - 1 and len(drafts) < 3  # more may have been cut
            text, answers, count, tokens = writer.expanded(
                draft.text, images, draft.answers, whole=whole
            )
            extras = writer.extras(images[:count]) | {"image_tokens": tokens}
            drafts[place] = Draft(text, answers, extras=extras if count else None)
        if tokens >= self._context:
            raise Skip("its images fill the model's context; see --image-size")
        self._images, self._image_tokens = self._images + count, self._image_tokens + tokens
        return drafts

    def length_allowed(self, draft: Draft) -> int:
        more = draft.extras["image_tokens"] if draft.extras else 0
        return min(self._max_length + more, self._context)

    def finished(self, draft: Draft, whole: Encoded) -> Encoded:
        if not draft.extras:
            return super().finished(draft, whole)
        token, cut = self._image_text().image_token, super().finished(draft, whole)
        if cut.tokens.count(token) < whole.tokens.count(token):  # an image is never cut
            return Encoded([], [], truncated=True)
        example = cut.example()
        is_trained = example.supervised & (example.tokens != token)
        trained = [(at, at + 1) for at in is_trained.nonzero()[:, 0].tolist()]
        extras = {key: draft.extras[key] for key in ("images", "image_size")}
        return cut._replace(trained=trained, extras=extras | {"targets": len(trained)})

    def describe(self, rest: Any) -> list[str]:
        images, tokens = self._images, self._image_tokens
        self._images = self._image_tokens = 0
        return [f"images: {images:,}, of {tokens / images:,.0f} tokens each"] if images else []


class ImageQuestionEncoder(QuestionEncoder):
    def __init__(self, *args: Any, image_text: Callable[[], ImageText]) -> None:
        super().__init__(*args)
        self._image_text = image_text

    def draft(self, record: Record) -> list[Draft]:
        if isinstance(record, Captioned):  # if the model was taught captions, its text is one
            prompt = self._prompting.prompt or record.text or USUAL_PROMPT
            record = Conversation(_asked_about(record, prompt))
        (draft,) = super().draft(record)
        if isinstance(record, Conversation) and (images := images_in(record.messages)):
            extras = {**(draft.extras or {}), **self._image_text().extras(images)}
            return [draft._replace(extras=extras)]
        return [draft]

    def tokens_of(self, turns: list[Message], tools: Sequence[Tool]) -> list[int]:
        if not images_in(turns):
            return super().tokens_of(turns, tools)
        return self._image_text().prompt(turns, tools, self._prompting)
