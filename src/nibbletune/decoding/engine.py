"""The decoding loop. Sequences join and leave its batch, and a shared beginning is read once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import torch

from nibbletune import devices
from nibbletune.data.chat import shared_start
from nibbletune.decoding.answer import Answer
from nibbletune.decoding.forward import ForwardStepper
from nibbletune.decoding.native import NativeStepper
from nibbletune.decoding.stepper import Reading, Stepper
from nibbletune.decoding.stock import StockBatches
from nibbletune.errors import NibbletuneError, log
from nibbletune.hf import probes
from nibbletune.hf.swaps import Fusions

MATMULS = ("auto", "int8", "float")
_MOST_ROWS, _MOST_REMEMBERED = 32, 16
_WORTH_WAITING_FOR = 16  # tokens that another sequence is about to read
_ROOM_TO_GROW = 256  # tokens that must be free for a sequence to join
_SHARE_OF_FREE_MEMORY = 0.4  # for the caches; a server has two engines


@dataclass(eq=False)
class _Row:
    answer: Answer
    cache: Any
    tokens: list[int]  # the prompt and what has been written
    read: int  # how many of them are in the cache
    embeddings: dict[int, Any]  # of the negative ones, which stand for images


class Engine:
    """One thread uses it. Between its steps, the model is as it was.

    The model may be trained only while the engine is idle, and `follow_weights` must come next.
    """

    def __init__(self, model: Any, matmul: str = "auto", base: bool = False) -> None:
        self._model = model.eval()
        self._adapters: Callable[[], Any] = model.disable_adapter if base else nullcontext
        self._waiting, self._rows = deque[Answer](), list[_Row]()
        self._remembered = deque[_Row](maxlen=_MOST_REMEMBERED)
        with self._adapters(), torch.no_grad():
            fusions = Fusions(model)
            native = NativeStepper.probed(model, fusions, matmul)
            self.stepper: Stepper | None = native or ForwardStepper.probed(model, fusions)
        # Switching the adapter off and on takes as long as a small model's token.
        self._in_a_pass = (
            nullcontext if native and not native.follows_the_adapter else self._adapters
        )
        self.in_integers = bool(native and native.in_integers)
        if matmul == "int8" and not self.in_integers:
            log.warning(
                "--matmul int8 changes nothing: it is for a dense, Llama-like model with 4-bit "
                "weights and a plain LoRA, on a CPU."
            )
        self._stock = StockBatches(model, fusions)
        self._longest = probes.longest_shared_row(model) or 2**63
        self._words = model.config.get_text_config(
            encoder=model.config.is_encoder_decoder or None
        ).vocab_size
        free = devices.memory_limit(model.device) - devices.memory_in_use(model.device)
        self.stay_within(free * _SHARE_OF_FREE_MEMORY)

    @classmethod
    @contextmanager
    def open(cls, model: Any, matmul: str = "auto", base: bool = False) -> Iterator[Self]:
        """With `base`, it answers with the model's adapter switched off."""
        engine = cls(model, parse_matmul(matmul), base)
        try:
            yield engine
        finally:
            engine.forget()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._rows)

    def stay_within(self, memory: float, rows: int = _MOST_ROWS) -> None:
        """The bytes that the caches may take, and the sequences that a pass may have."""
        self._most_tokens = int(memory / (self.stepper.bytes_per_token if self.stepper else 1))
        self._most_rows = rows

    def follow_weights(self) -> None:
        self.forget()
        if self.stepper:
            self.stepper.follow_weights()

    def forget(self) -> None:
        """Cancels every answer, and lets go of the caches of those that have ended."""
        self.clear()
        self._remembered.clear()
        if self.stepper:
            self.stepper.forget()

    def add(self, answer: Answer) -> None:
        answer.begin(self._model)
        if not answer.prompt:
            answer.finish("error", NibbletuneError("The prompt is empty."))
        elif not 0 <= min(answer.prompt) <= max(answer.prompt) < self._words:
            fault = "The prompt holds a token that the model has no embedding for."
            answer.finish("error", NibbletuneError(fault))
        elif answer.limit < 1:
            answer.finish("length")
        else:
            self._waiting.append(answer)

    def run(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        """Yields each one when it has ended."""
        coming, begun = iter(answers), list[Answer]()
        try:
            while begun := [*begun, *self._added(islice(coming, 4 * self._most_rows - len(begun)))]:
                self.step()
                yield from (answer for answer in begun if answer.end)
                begun = [answer for answer in begun if not answer.end]
        finally:
            self.clear()

    def clear(self) -> None:
        """Cancels every answer that has not ended."""
        for answer in (*self._waiting, *(row.answer for row in self._rows)):
            answer.finish("cancelled")
        if self._rows and self.stepper:  # Ctrl-C may have left a pass half done
            self._remembered.clear()
            self.stepper.forget()
        self._waiting.clear()
        self._rows = []

    def step(self) -> None:
        self._waiting = deque(answer for answer in self._waiting if answer.goes_on())
        self._let_go()
        with torch.no_grad():
            if self.stepper:
                self._make_room(self.stepper)
                self._admit(self.stepper)
                if self._rows:
                    self._advance(self.stepper, self._rows)
            elif self._waiting:
                self._write_whole(None)
        self._let_go()

    def _added(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        for answer in answers:
            self.add(answer)
            yield answer

    def _let_go(self) -> None:
        """A later prompt may go on from a sequence that has ended, as a chat's next turn does."""
        going = [row for row in self._rows if row.answer.goes_on()]
        if len(going) < len(self._rows):
            self._remembered.extend(r for r in self._rows if r.answer.end not in (None, "error"))
            for row in {*self._rows} - {*going}:
                row.embeddings, row.answer.images = {}, None
            self._rows = going

    def _make_room(self, stepper: Stepper) -> None:
        """A sequence that is put back loses its cache, and none of its tokens."""
        for row in [row for row in self._rows if len(row.tokens) > self._longest]:
            self._rows.remove(row)
            self._waiting.appendleft(row.answer)
        while len(self._rows) > 1 and stepper.held(_lengths(self._rows)) > self._most_tokens:
            self._waiting.appendleft(self._rows.pop().answer)
        spare = self._most_tokens - stepper.held(_lengths(self._rows))
        while self._remembered and sum(_lengths(self._remembered)) > spare:
            self._remembered.popleft()

    def _admit(self, stepper: Stepper) -> None:
        while self._waiting and len(self._rows) < self._most_rows:
            answer = self._waiting[0]
            tokens = answer.prompt + answer.tokens
            if len(tokens) > self._longest:  # its positions would change those of the others
                self._write_whole([answer])
                continue
            unread = sum(len(row.tokens) - row.read for row in self._rows)
            needed = stepper.held(
                [*_lengths(self._rows), len(tokens) + min(answer.limit, _ROOM_TO_GROW)]
            )
            if self._rows and (unread >= stepper.tokens_per_pass or needed > self._most_tokens):
                return
            if not (seen := self._with_images(stepper, answer)):
                continue
            tokens, embeddings = seen[0] + answer.tokens, seen[1]
            others, start = (*self._rows, *self._remembered), tokens[:-1]
            shared = {row: shared_start(row.tokens, start) for row in others}
            donor = max(others, key=lambda row: min(shared[row], row.read), default=None)
            read = min(shared[donor], donor.read) if donor else 0
            if any(shared[row] >= read + _WORTH_WAITING_FOR for row in self._rows):
                return
            try:
                cache = stepper.new_cache(donor and donor.cache, read)
            except Exception as error:  # the copy found no memory
                self._waiting.popleft().finish("error", error)
                continue
            if donor and donor in self._remembered and read == donor.read:
                self._remembered.remove(donor)  # the new one has all of it
            self._rows.append(_Row(self._waiting.popleft(), cache, tokens, read, embeddings))

    def _with_images(
        self, stepper: Stepper, answer: Answer
    ) -> tuple[list[int], dict[int, Any]] | None:
        """The prompt as the stepper reads it. None if the answer has been dealt with instead."""
        if not answer.images:
            return answer.prompt, {}
        try:
            with self._adapters():
                seen = stepper.takes_embeddings and answer.images.as_embeddings(answer.prompt)
        except Exception as error:  # the image is this answer's alone
            self._waiting.popleft().finish("error", error)
            return None
        if not seen:
            self._write_whole([answer])
        return seen or None

    def _advance(self, stepper: Stepper, rows: list[_Row]) -> None:
        readings, spare = dict[_Row, Reading](), stepper.tokens_per_pass
        for row in rows:
            tokens = row.tokens[row.read : row.read + max(spare, 1)]
            is_last = row.read + len(tokens) == len(row.tokens)
            readings[row] = Reading(row.cache, tokens, is_last, row.embeddings)
            spare -= len(tokens) - 1
        try:
            with self._in_a_pass():
                logits = iter(stepper.read(list(readings.values())))
        except Exception as error:
            self._find_the_fault(stepper, rows, error)
            return
        for row, reading in readings.items():
            row.read += len(reading.tokens)
            if reading.wants_logits:
                row.answer.take(next(logits))
                row.tokens += row.answer.tokens[-1:]

    def _find_the_fault(self, stepper: Stepper, rows: list[_Row], error: Exception) -> None:
        """The caches may be half written, so each sequence starts again, and alone."""
        self._remembered.clear()
        stepper.forget()
        if len(rows) == 1:
            rows[0].answer.finish("error", error)
        for row in rows if len(rows) > 1 else ():
            row.cache, row.read, length = stepper.new_cache(), 0, len(row.tokens)
            while len(row.tokens) == length and row.answer.goes_on():
                self._advance(stepper, [row])
        for row in self._rows:
            row.cache, row.read = stepper.new_cache(), 0

    def _write_whole(self, group: list[Answer] | None) -> None:
        with self._adapters():
            group = group or self._stock.group(list(self._waiting), self._most_rows)
        self._waiting = deque(answer for answer in self._waiting if answer not in group)
        try:
            with self._adapters():
                self._stock.write(group)
        except Exception as error:
            going = [answer for answer in group if answer.goes_on()]
            for answer in going:
                if len(group) > 1 and not answer.tokens:
                    self._write_whole([answer])
                else:
                    answer.finish("error", error)


def _lengths(rows: Iterable[_Row]) -> list[int]:
    return [len(row.tokens) for row in rows]


def parse_matmul(matmul: str) -> str:
    if str(matmul).lower() not in MATMULS:
        raise NibbletuneError(f"Unknown matmul '{matmul}'. Choose auto, int8 or float.")
    return matmul.lower()
