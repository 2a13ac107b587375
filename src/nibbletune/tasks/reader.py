"""A job's data, checked against the model before any weight is loaded."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from nibbletune.data.columns import Columns
from nibbletune.data.encoding import SEPARATOR, NeedsSeparator, NeedsTemplate
from nibbletune.data.examples import Examples, Store
from nibbletune.data.media import NO_COLUMN
from nibbletune.data.preparation import Tally, prepare
from nibbletune.data.records import Records
from nibbletune.data.row_encoder import RowEncoder
from nibbletune.data.templates import ALPACA_INPUT, ALPACA_TEMPLATE, PLAIN, template_for
from nibbletune.errors import NibbletuneError, log, muted
from nibbletune.formats.prompting import MEDIA_OPTIONS, Prompting
from nibbletune.models.sources import Source
from nibbletune.models.taught import prompting_of
from nibbletune.progress import say
from nibbletune.settings import IMAGE_SIZES, flag_for
from nibbletune.tasks.task import Task

_LABELS = {"label", "labels", "category", "score"}


@dataclass(frozen=True)
class Data:
    examples: Examples
    tallies: list[Tally]  # one for each data set
    prompting: Prompting = field(default_factory=Prompting)  # how its rows became examples

    @property
    def highest_token(self) -> int:
        return max(tally.highest_token for tally in self.tallies)

    @property
    def vocabulary(self) -> set[int]:
        """The tokens that occur."""
        return set().union(*(tally.vocabulary for tally in self.tallies))

    def place_of(self, index: int) -> str:
        """The file and the line of one of the first examples."""
        for tally in self.tallies:
            if index < tally.examples:
                break
            index -= tally.examples
        return tally.places[index]


class Layout:
    """How rows become examples. This is the task's own way, and an objective may have another."""

    @property
    def takes_media(self) -> bool:
        return True

    def records(self, data: Any, columns: Columns, **options: Any) -> Records:
        return Records(data, columns, **options)

    def encoder(self, reader: "Reader", prompting: Prompting) -> RowEncoder:
        if reader.on_inputs and not reader.task.has_words:
            raise NibbletuneError(
                f"--train-on-inputs is for a decoder, not for {reader.task.noun}."
            )
        return reader.task.encoder(
            reader.tokenizer, reader.max_length, prompting, on_inputs=reader.on_inputs
        )


@dataclass(frozen=True)
class Reader:
    tokenizer: Any
    words: int | None  # that the model has embeddings for
    max_length: int
    columns: Columns  # as the user named them
    task: Task
    asking: Prompting = field(default_factory=lambda: Prompting(today=date.today()))
    on_inputs: bool = False  # prompts are trained on too
    encoding: str | None = None
    layout: Layout = field(default_factory=Layout)

    @classmethod
    def of(
        cls,
        source: Source,
        columns: Columns,
        max_length: int | None,
        task: Task,
        template: str | None,
        special_tokens: dict[Any, Any] | None = None,
        *,
        encoding: str | None = None,
        as_taught: bool = False,
        media: Mapping[str, Any] | None = None,
    ) -> "Reader":
        """A run passes its columns and separator on; with `as_taught`, all that it remembers.

        `media` holds the user's MEDIA_OPTIONS.
        """
        config, tokenizer = source.config(), task.tokenizer(source)
        if special_tokens and not task.has_words:
            raise NibbletuneError(f"--special-tokens is not for {task.noun}.")
        for role, given in (special_tokens or {}).items():
            if role.startswith("additional"):
                tokenizer.add_tokens(given, special_tokens="special" in role)
            elif isinstance(given, str):
                tokenizer.add_special_tokens({role: given})
            else:
                raise NibbletuneError(f"The {role} is one token, not a list.")
        context = task.longest_input(config, tokenizer)
        if max_length and context and max_length > context:
            raise NibbletuneError(
                f"--max-length {max_length} is more than the model's {context} positions."
            )
        reads_media = task.columns(columns).media_kind  # it refuses names that it has no use for
        if columns.media and columns.media.lower() != NO_COLUMN and not reads_media:
            raise NibbletuneError(f"--media-column is not for {task.noun} that reads text alone.")
        trained = source.record and source.record.settings
        if trained and "media_column" not in trained and reads_media and not columns.media:
            columns = replace(columns, media=NO_COLUMN)  # its release read no images
        if template and not task.has_turns:
            raise NibbletuneError(f"--template is for a language model, not for {task.noun}.")
        if template:
            tokenizer.chat_template = template_for(template, tokenizer)
        if tokenizer.chat_template == ALPACA_TEMPLATE:
            columns = replace(columns, context_heading=ALPACA_INPUT)
        length = max_length or min(
            task.usual_length(predicting=columns.predicting), context or 2**63
        )
        words = None if source.adapter else getattr(config.get_text_config(), "vocab_size", None)
        taught = prompting_of(source, tokenizer)
        if columns.names() or not task.stored_in(source):
            # A classifier that is told of one column still remembers its others.
            keeps = "label" in taught.columns or not columns.named
            kept = taught.columns if task.stored_in(source) and keeps else {}
            taught = taught.model_copy(update={"columns": kept | columns.names()})
        if not as_taught:
            passed_on = taught.model_dump(include={"separator", "columns", *task.options})
            taught = Prompting(today=date.today(), **passed_on)
        taught = with_options(task, taught, media or {}, tokenizer)
        return cls(tokenizer, words, length, columns, task, taught, encoding=encoding)

    def read(
        self,
        data: list[Any],
        *,
        held_out: bool = False,
        may_add_tokens: bool = False,
        scratch: Path | None = None,
        most_rows: int | None = None,
    ) -> Data:
        """Gives the tokenizer the default chat template, if the data needs one and it has none."""
        chosen = [self._columns_for(each, held_out=held_out) for each in data]
        named = next((columns.names() for columns in chosen if columns.names()), {})
        asking, read = self.asking.model_copy(update={"columns": named}), None
        while read is None:  # from the start again, since the rows before change too
            records = [
                self._records(each, columns, held_out=held_out)
                for each, columns in zip(data, chosen, strict=True)
            ]
            try:
                read = self._prepared(records, asking, Store(scratch), most_rows)
            except NeedsTemplate:
                log.warning(
                    "The model has no chat template; using plain 'User:' and 'Assistant:' turns."
                )
                self.tokenizer.chat_template = template_for(PLAIN, self.tokenizer)
            except NeedsSeparator:
                asking = asking.model_copy(update={"separator": SEPARATOR})
        if read.prompting.separator != self.asking.separator and read.prompting.separator:
            log.warning("The model has no chat template, so a line break follows each question.")
        is_blind = not (self.columns.media or self.task.columns(self.columns).media_kind)
        for tally in read.tallies:
            # A word of the tokenizer's own that the model lacks means that they are no pair.
            new = may_add_tokens and tally.highest_token in self.tokenizer.added_tokens_decoder
            if self.words and tally.highest_token >= self.words and not new:
                token = self.tokenizer.convert_ids_to_tokens(tally.highest_token)
                raise NibbletuneError(
                    f"{tally.name} uses the token {token!r} (id {tally.highest_token}), "
                    f"but the model has embeddings for only {self.words} tokens."
                )
            say(tally.summary())
            if self.task.has_turns and "text" in tally.used and _LABELS & {*tally.unused}:
                log.warning("This is a language model, so it learns no label. See --task classify.")
            if {"image", "images", "audio"} & {*tally.unused} and is_blind:
                log.warning(f"The images or sounds of {tally.name} are not used, only its text.")
        return read

    def records(self, data: Any) -> Records:
        """Of held-out data, for a job that keeps no examples."""
        return self._records(data, self._columns_for(data, held_out=True), held_out=True)

    def _prepared(
        self, data: list[Records], asking: Prompting, store: Store, most_rows: int | None
    ) -> Data:
        encoder = self.layout.encoder(self, asking)
        options: dict[str, Any] = {"max_length": self.max_length, "most_rows": most_rows}
        tallies = [
            prepare(each, encoder, store, tokenizer=self.tokenizer, **options) for each in data
        ]
        return Data(store.examples(), tallies, encoder.used())

    def _columns_for(self, data: Any, *, held_out: bool) -> Columns:
        """Those that the model remembers, unless the first row has only the usual ones."""
        remembered = self.columns.renamed(self.asking.columns)
        if self.asking.columns and remembered != self.columns:
            for columns in (remembered, self.columns):
                with suppress(NibbletuneError), muted():
                    next(iter(self._records(data, columns, held_out=held_out)), None)
                    return columns
            return remembered
        return self.columns

    def _records(self, data: Any, columns: Columns, *, held_out: bool) -> Records:
        legacy = self.asking.legacy
        columns = self.task.columns(columns, legacy=legacy)
        if columns.media_kind and not self.layout.takes_media:
            columns = replace(columns, text_only=True)
        return self.layout.records(
            data, columns, held_out=held_out, encoding=self.encoding, legacy=legacy
        )


def with_options(
    task: Task, taught: Prompting, flags: Mapping[str, Any], tokenizer: Any
) -> Prompting:
    """The user's MEDIA_OPTIONS take the place of those that the model remembers."""
    given = {name: flags[name] for name in MEDIA_OPTIONS if flags.get(name) is not None}
    if refused := [flag_for(name) for name in given if name not in task.options]:
        raise NibbletuneError(f"{refused[0]} is not for {task.noun} of this kind.")
    if given.get("image_size", IMAGE_SIZES[0]) not in IMAGE_SIZES:
        raise NibbletuneError(f"--image-size is from {IMAGE_SIZES[0]} to {IMAGE_SIZES[-1]} pixels.")
    return task.completed(taught.model_copy(update=given), tokenizer)
