"""The values of a row, checked and made plain."""

import ast
import datetime
import json
import re
import unicodedata
from decimal import Decimal
from typing import Any

from nibbletune.data.columns import key_of
from nibbletune.data.media import INLINE
from nibbletune.data.readers import RECORD_LIMIT, too_large
from nibbletune.data.readers.json_values import with_real_numbers
from nibbletune.errors import NibbletuneError, some_of

_LIST_AS_TEXT = re.compile(r"""\[\s*(["'].*["']|[\d.,\s]*|[^,]+,.+)\s*\]""", re.DOTALL)
_QUOTED = re.compile(r"""(["'])(?:(?!\1)[^\\]|\\.)*\1""")


def fields_of(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise NibbletuneError(f"{what} must be a JSON object, not {_glimpse(value)}.")
    fields = {key_of(key): field for key, field in value.items()}
    if len(fields) < len(value):
        raise NibbletuneError(f"{what} has names that differ only in case: {some_of(value)}.")
    return fields


def text_of(value: object, name: str) -> str:
    """Empty for a missing value."""
    if isinstance(value, str):
        if len(value) > RECORD_LIMIT and INLINE.match(value):  # the row's limit has let it pass
            raise too_large(f"'{name}'")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise NibbletuneError(f"'{name}' holds half of an escaped character pair.") from None
        # An accent that is stored apart from its letter would become other tokens.
        return unicodedata.normalize("NFC", value)
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    if value is None:
        return ""
    by_column = isinstance(value, dict) and "0" in value
    hint = ' From pandas, save with orient="records".' * by_column
    raise NibbletuneError(f"'{name}' must be text, not {_glimpse(value)}.{hint}")


def structure_of(value: object, name: str) -> Any:
    """A list or an object. Tables, and many data sets, hold one as JSON text."""
    if not isinstance(value, str):
        return with_real_numbers(value)
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise NibbletuneError(
            f"'{name}' is not valid JSON ({error.msg}): {_glimpse(value)}."
        ) from None


def list_of(value: object, name: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = structure_of(value, name)
    if value and not isinstance(value, list):
        raise NibbletuneError(f"'{name}' must be a list, not {_glimpse(value)}.")
    return value if isinstance(value, list) else []


def items_of(value: object, name: str) -> list[str] | None:
    """A list of short texts, which a table may hold as JSON, Python or numpy prints it.

    None if the value is no list.
    """
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(text := value.strip()):
        try:
            value = json.loads(text)
        except ValueError:
            value = _printed_items(text[1:-1].strip(), name)
    return [text_of(item, name).strip() for item in value] if isinstance(value, list) else None


def _printed_items(text: str, name: str) -> list[str]:
    if not text.startswith(("'", '"')):
        return text.split("," if "," in text else None)
    try:
        return [ast.literal_eval(item[0]) for item in _QUOTED.finditer(text)]
    except (SyntaxError, ValueError):
        raise NibbletuneError(f"'{name}' is not a valid list: {_glimpse(text)}.") from None


def _glimpse(value: object) -> str:
    text = json.dumps(with_real_numbers(value), default=repr)
    return text if len(text) <= 40 else f"{text[:40]}..."
