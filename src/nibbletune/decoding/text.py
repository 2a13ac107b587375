"""An answer's text, whole or piece by piece."""

from collections.abc import Sequence
from typing import Any

from nibbletune.data.questions import after_lead

_HALF_A_CHARACTER = "\ufffd"
_TIDIED = len(" n't")  # the longest text from which a tokenizer may take a space


class Text:
    """It ends before the first `stop` string, and leaves out the `lead` that every answer has.

    `keep_special` is for answers that may call tools, since some models mark a call with a special
    token.
    """

    def __init__(
        self, tokenizer: Any, stop: Sequence[str] = (), lead: str = "", keep_special: bool = False
    ) -> None:
        self._tokenizer, self._stop = tokenizer, [each for each in stop if each]
        self._lead, self._keep_special = lead if lead.strip() else "", keep_special
        self._tokens: list[int] = []
        # A token's text can depend on the one before it, so the last piece is decoded again.
        self._context = self._decoded = 0
        self._may_be_lead, self._held, self._shown = bool(self._lead), "", 0
        self.stopped = False
        self._tidies = tokenizer.clean_up_tokenization_spaces and " ." not in self._decode(
            tokenizer("a .", add_special_tokens=False).input_ids
        )

    @property
    def whole(self) -> str:
        return self.of(self._tokens)

    def of(self, tokens: list[int]) -> str:
        return self.before_stop(self._decode(after_lead(tokens, self._lead, self._tokenizer)))

    def before_stop(self, text: str) -> str:
        return text[: min((text.index(s) for s in self._stop if s in text), default=None)]

    def push(self, token: int) -> str:
        """The text that is now certain."""
        if self.stopped:
            return ""
        self._tokens.append(token)
        self._held += self._next_piece()
        certain = self.before_stop(self._held)
        self.stopped = len(certain) < len(self._held)
        if not self.stopped:
            certain = certain[: self._where_a_stop_may_begin()]
        self._held, self._shown = self._held[len(certain) :], self._shown + len(certain)
        return certain

    def meets_a_stop(self, token: int) -> bool:
        """An answer's `on_token`, where nobody waits for the pieces."""
        self.push(token)
        return self.stopped

    def finish(self) -> str:
        """What `push` held back."""
        rest = self.whole[self._shown :]
        self._shown += len(rest)
        return rest

    def _next_piece(self) -> str:
        tokens = self._tokens
        if self._tidies and not self._lead:  # a later token can change the last few characters
            certain = self._decode(tokens)[:-_TIDIED].rstrip(_HALF_A_CHARACTER)
            return certain[self._shown + len(self._held) :]
        if self._may_be_lead:
            if self._lead[:-1].startswith(self._tokenizer.decode(tokens)):
                return ""
            taken = len(tokens) - len(after_lead(tokens, self._lead, self._tokenizer))
            self._may_be_lead, self._context, self._decoded = False, taken, taken
        before = self._decode(tokens[self._context : self._decoded])
        piece = self._decode(tokens[self._context :])[len(before) :]
        if not piece or piece.endswith(_HALF_A_CHARACTER):
            return ""
        self._context, self._decoded = self._decoded, len(tokens)
        return piece

    def _where_a_stop_may_begin(self) -> int | None:
        held, starts = self._held, range(len(self._held))
        return next((at for at in starts if any(s.startswith(held[at:]) for s in self._stop)), None)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not self._keep_special))
