"""How to quantize."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.settings import known_block_size, known_quant_type

LAYER_TYPES = ("linear", "experts", "conv2d", "embedding")
STORAGE_DTYPES = (torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.float32)


@dataclass
class QuantSpec:
    """The fields of the public QuantConfig, without its ties to transformers."""

    type: str = "nf4"
    block_size: int = 64
    double_quant: bool = True
    storage_dtype: torch.dtype = torch.uint8
    skip_modules: list[str] | None = None
    layer_types: Sequence[str] = ("linear", "experts")

    def __post_init__(self) -> None:
        self.type, self.block_size = known_quant_type(self.type), known_block_size(self.block_size)
        if self.type == "int8" and self.block_size != QuantSpec.block_size:
            log.warning(f"int8 has one scale per row; block size {self.block_size} has no effect.")
        if self.storage_dtype not in STORAGE_DTYPES:
            raise NibbletuneError(f"storage_dtype must be one of {STORAGE_DTYPES}.")
        self.layer_types = tuple(self.layer_types)
        if not set(self.layer_types) <= set(LAYER_TYPES):
            raise NibbletuneError(f"layer_types is a list of: {', '.join(LAYER_TYPES)}.")
        if isinstance(self.skip_modules, str):
            self.skip_modules = [self.skip_modules]
        for entry in self.skip_modules or ():
            try:
                re.compile(entry)
            except re.error as error:
                raise NibbletuneError(f"skip_modules: '{entry}' is not a regex: {error}.") from None


def is_skipped(name: str, entries: list[str]) -> bool:
    """transformers' rule: an entry is a regex for the name's leading parts, or a plain suffix."""
    return any(
        name.endswith(entry) or re.match(rf"(?:{entry})(?:$|(?=\.)|(?<=\.))", name)
        for entry in entries
    )


def report_unused_skips(entries: list[str] | None, names: Collection[str]) -> None:
    if unused := [e for e in entries or () if not any(is_skipped(name, [e]) for name in names)]:
        log.warning(f"skip_modules: no layer is named {some_of(unused)}.")
