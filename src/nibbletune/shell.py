"""Commands that a user can paste into the terminal of this system."""

import re
import shlex
import sys
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w\\/:.+=-]+")
_EXPANDED_IN_DOUBLE_QUOTES = re.compile(r'["$`%\u201c-\u201e]|\\$')
_SINGLE_QUOTES = re.compile("['\u2018-\u201b]")  # PowerShell takes the curly ones for quotes too


def command_line(words: Iterable[object]) -> str:
    quoted = _for_windows if sys.platform == "win32" else shlex.quote
    return " ".join(quoted(str(word)) for word in words)


def _for_windows(word: str) -> str:
    """Double quotes suit both cmd and PowerShell. Where they cannot, it is for PowerShell."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    if not _EXPANDED_IN_DOUBLE_QUOTES.search(word):
        return f'"{word}"'
    return "'" + _SINGLE_QUOTES.sub(r"\g<0>\g<0>", word) + "'"
