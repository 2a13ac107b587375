"""Rows of a text, or a pair of texts, with one value to predict."""

from collections.abc import Iterator
from typing import Any

from nibbletune.data.fields import text_of
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder, Skip
from nibbletune.formats.prompting import Prompting


def answer_of(row: Fields) -> tuple[str, Any]:
    """The name of the last column, and its value."""
    return next(reversed(row.values.items()))


def has_text(row: Fields) -> bool:
    return all(str(value or "").strip() or value == 0 for value in row.inputs.values())


class TextEncoder(RowEncoder):
    """A subclass reads the value."""

    _names: dict[str, str] | None = None

    def answered(self, draft: Draft, name: str, value: Any) -> Draft:
        raise NotImplementedError

    def draft(self, record: Record) -> list[Draft]:
        assert isinstance(record, Fields)
        names = list(record.inputs)
        texts = [text_of(record.values[name], name) for name in names]
        if not all(map(str.strip, texts)):
            raise Skip("empty text")
        draft = Draft(texts[0], pair=texts[1] if texts[1:] else None)
        if not record.answered:
            return [draft]
        answer, value = answer_of(record)
        self._names = self._names or dict(zip(("text", "pair"), names, strict=False), label=answer)
        return [self.answered(draft, answer, value)]

    def used(self) -> Prompting:
        return self._prompting.model_copy(update={"columns": self._names or {}})

    def encode(self, rows: list[list[Draft]]) -> Iterator[list[Encoded]]:
        drafts = [draft for (draft,) in rows]
        texts = [(draft.text, draft.pair) if draft.pair else draft.text for draft in drafts]
        whole = self._tokenizer(texts, verbose=False) if texts else {}
        for index, draft in enumerate(drafts):
            row = {key: values[index] for key, values in whole.items()}
            too_long = len(row["input_ids"]) > self._max_length
            if too_long:  # the tokenizer cuts it, so that its closing token stays
                row = self._tokenizer(
                    draft.text, draft.pair, truncation=True, max_length=self._max_length
                )
            label, extras = draft.label, draft.extras
            if draft.pair and any(types := row.get("token_type_ids", ())):
                label, extras = None, {"label": label, **(extras or {}), "types": types}
            yield [Encoded(row["input_ids"], [], label, too_long, extras)]
