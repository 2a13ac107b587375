"""Images and sound: what a row says of them, and reading them when they are needed."""

import base64
import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from nibbletune.errors import NibbletuneError

Kind = Literal["image", "sound"]

SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    "sound": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff"),
}
# Common, and not readable. In a folder they are refused by name, instead of being passed over.
TO_CONVERT: dict[Kind, tuple[str, ...]] = {
    "image": (".heic", ".heif"),
    "sound": (".m4a", ".aac", ".wma", ".webm"),
}
FILE_NAME = "file_name"
_FILES = (FILE_NAME, "filename", "file", "path")
COLUMNS: dict[Kind, tuple[str, ...]] = {
    "image": ("image", "images", *_FILES, "file_names", "image_path", "img", "picture", "photo"),
    "sound": ("audio", *_FILES, "audio_path", "audio_filepath", "sound"),
}
NO_COLUMN = "none"

_URL = re.compile(r"[a-z][a-z\d+.-]+://", re.IGNORECASE)
INLINE = re.compile(r"data:[^,]{0,99};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class Media:
    """A file, or the bytes of one."""

    name: str  # for messages
    source: Path | bytes = field(repr=False)

    def opened(self) -> IO[bytes]:
        if isinstance(self.source, bytes):
            return io.BytesIO(self.source)
        if not self.source.is_file():
            raise NibbletuneError(f"there is no file {self.source}.")
        try:
            return self.source.open("rb")
        except OSError as error:
            raise NibbletuneError(f"{self.source} cannot be read: {error.strerror}.") from None


def media_of(value: Any, kind: Kind, folder: Path | None) -> Media | None:
    """None for an empty cell. Paths start from `folder`; without one, they are refused."""
    if isinstance(value, dict) and value.get("array") is not None and kind == "sound":
        from nibbletune.data.media.sounds import as_wav

        value = as_wav(value["array"], value.get("sampling_rate"))
    elif isinstance(value, dict) and value.keys() <= {"bytes", "path", "url", "detail"}:
        value = value.get("bytes") or value.get("path") or value.get("url")
    elif hasattr(value, "getexif"):  # Pillow's
        from nibbletune.data.media.pictures import as_png

        value = as_png(value)
    if isinstance(value, bytes):
        return Media(f"the {kind}", value) if value else None
    if value is None or not (text := str(value).strip()):
        return None
    if not isinstance(value, str | Path):
        raise NibbletuneError(f"the {kind} must be a file's path, not {text[:40]}.")
    if inline := INLINE.match(text):
        try:
            return Media(f"the inline {kind}", base64.b64decode(text[inline.end() :]))
        except ValueError:
            raise NibbletuneError(f"the inline {kind} is not valid base64.") from None
    if folder is None:
        raise NibbletuneError(f"the {kind} must be inline, as a data: URL in base64.")
    if _URL.match(text):
        raise NibbletuneError(
            f"nothing is fetched from a URL ({text[:60]}). Download the {kind}, and give its path."
        )
    if "\0" in text or max(map(len, re.split(r"[/\\]", text))) > 255:
        raise NibbletuneError(f"the {kind} must be a file's path, not {text[:40]!r}.")
    path = folder / text
    path = path if path.exists() else folder / text.replace("\\", "/")  # written on Windows
    return Media(str(path), path.absolute())


def seems_an_image(column: str, value: Any, folder: Path | None) -> bool:
    """In a table of texts, `image` may hold "ubuntu:22.04", and `file_name` "main.py"."""
    if is_named_as(value, "image") or not isinstance(value, str):
        return not isinstance(value, int | float)
    # Path.is_file would raise for a text that is too long to be a name.
    is_there = _URL.match(value) or (folder and os.path.isfile(folder / value))  # noqa: PTH113
    return bool(INLINE.match(value) or (is_there and column not in _FILES))


def is_named_as(name: object, kind: Kind) -> bool:
    return str(name).strip().lower().endswith((*SUFFIXES[kind], *TO_CONVERT[kind]))
