"""What a GGUF file says before its weights. Imports no torch.

The gguf package's reader takes seconds over a large vocabulary, and trusts every size.
"""

import hashlib
import math
import mmap
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from nibbletune.errors import NibbletuneError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_ITEMS, _MOST_ENTRIES, _LONGEST_TEXT = 1 << 21, 1 << 16, 1 << 26
_SAMPLED_BYTES = 4096
_LENGTH = struct.Struct("<Q")


class Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]  # in torch's order
    file: Path
    start: int
    size: int


class Strings(NamedTuple):
    """A list that is read only if the tokenizer is wanted."""

    file: Path
    start: int
    length: int

    def read(self) -> list[str]:
        with _mapped(self.file) as data:
            cursor = _Cursor(self.file, data, self.start)
            return [cursor.text() for _ in range(self.length)]


@dataclass(frozen=True)
class Header:
    path: Path
    values: dict[str, Any]
    tensors: dict[str, Tensor]  # of all its parts

    def fingerprint(self) -> str:
        """A hash of each tensor's name, type, shape and first bytes, however the file is split."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            with tensor.file.open("rb") as file:
                file.seek(tensor.start)
                sample = file.read(min(tensor.size, _SAMPLED_BYTES))
            digest.update(f"{name} {tensor.type} {tensor.shape}".encode() + sample)
        return digest.hexdigest()


def parts_of(path: Path) -> list[Path]:
    """Any part of a split file names them all."""
    if not (match := _PART.fullmatch(path.name)):
        return [path]
    count = int(match[2])
    return [
        path.with_name(f"{match[1]}-{n + 1:05}-of-{count:05}{match[3]}") for n in range(count or 1)
    ]


def read_header(path: Path) -> Header:
    headers = []
    for part in parts_of(path):
        if not part.is_file():
            raise NibbletuneError(f"{part} is missing. All the parts go in one folder.")
        status = part.stat()
        headers.append(_read_part(part, (status.st_size, status.st_mtime_ns, status.st_ino)))
    first, tensors = headers[0], {n: t for each in headers for n, t in each.tensors.items()}
    if (count := first.values.get("split.count") or 1) != len(headers):
        raise NibbletuneError(
            f"{path} is one of {count} parts. Give them their own names again, which end like "
            "-00001-of-00002.gguf."
        )
    return Header(first.path, first.values, tensors)


def damaged(path: Path, fault: str) -> NibbletuneError:
    return NibbletuneError(f"{path} is damaged or cut short: {fault}. Download or copy it again.")


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@lru_cache(maxsize=16)
def _read_part(path: Path, version: tuple[int, ...]) -> Header:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise NibbletuneError(
                f"{path} is not a GGUF file. Download it again; in a git clone, run `git lfs pull`."
            )
    with _mapped(path) as data:
        cursor = _Cursor(path, data, 4)
        if (layout := cursor.number("I")) not in (2, 3):
            raise NibbletuneError(f"{path} has GGUF version {layout}, and only 2 and 3 are read.")
        tensor_count, value_count = cursor.count(_MOST_ENTRIES), cursor.count(_MOST_ENTRIES)
        values = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(value_count)}
        tensors = {cursor.text(): cursor.tensor() for _ in range(tensor_count)}
        alignment = values.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 4 or alignment.bit_count() != 1:
            raise damaged(path, f"its alignment is {alignment}")
        first = end = cursor.at + -cursor.at % alignment
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
            tensors[name] = tensor = tensor._replace(start=first + tensor.start)
            if tensor.start < end or tensor.start % alignment:
                raise damaged(path, f"{name} does not begin where it should")
            if (end := tensor.start + tensor.size) > len(data):
                raise damaged(path, f"{name} would end at byte {end:,}, of {len(data):,}")
    return Header(path, values, tensors)


@dataclass
class _Cursor:
    path: Path
    data: mmap.mmap
    at: int

    def take(self, size: int) -> bytes:
        if size > len(self.data) - self.at:
            raise damaged(self.path, "it ends within its header")
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, most: int) -> int:
        if (count := self.number("Q")) > most:
            raise damaged(self.path, f"its header has a length of {count:,}")
        return int(count)

    def text(self) -> str:
        return self.take(self.count(_LONGEST_TEXT)).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(self._code(kind))
        kind, count = self.number("I"), self.count(_MOST_ITEMS)
        if kind != _STRING:
            size = struct.calcsize(code := self._code(kind))
            return list(struct.unpack(f"<{count}{code}", self.take(count * size)))
        strings, at, data, length_at = (
            Strings(self.path, self.at, count),
            self.at,
            self.data,
            _LENGTH.unpack_from,
        )
        try:
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
        except (struct.error, OverflowError):
            at = len(data) + 1
        self.at = at
        self.take(0)
        return strings

    def tensor(self) -> Tensor:
        if not 0 < (rank := self.number("I")) <= 4:
            raise damaged(self.path, f"a tensor has {rank} dimensions")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        number, start = self.number("I"), self.number("Q")
        if number not in gguf.GGML_QUANT_SIZES:
            raise NibbletuneError(
                f"{self.path} has weights of type {number}, which the gguf package does not know."
            )
        weights, size = gguf.GGML_QUANT_SIZES[number]
        if shape[-1] % weights or 0 in shape:
            raise damaged(self.path, f"a tensor's shape, {list(shape)}, does not suit its type")
        kind = gguf.GGMLQuantizationType(number).name.lower()
        return Tensor(kind, shape, self.path, start, math.prod(shape) // weights * size)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self.path, f"a setting is of the unknown kind {kind}")
        return _NUMBERS[kind]
