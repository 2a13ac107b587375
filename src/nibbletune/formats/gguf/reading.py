"""A GGUF file as a configuration and weights. Blocks stay as they are, mapped from the file."""

import math
import mmap
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats.gguf import layout, rope, settings
from nibbletune.formats.gguf.families import Family
from nibbletune.formats.gguf.header import Header, Tensor, damaged
from nibbletune.kernels.block_types import BLOCK_TYPES
from nibbletune.quant.storage import current_disk, tensor_in
from nibbletune.quant.tensor import PackedTensor, in_stored_blocks

METHOD = "gguf"
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Some files have the tensors that read one input as one. Each is a run of its rows.
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
_TOWERS = re.compile(r"(v|a|mm)\..*")
_OF_SHARED_KEYS = re.compile(r"blk\.\d+\.attn_(k|v|k_norm)\.weight")


def family_of(header: Header) -> Family:
    kind, name = header.values.get("general.type"), header.values.get("general.architecture")
    if kind in ("adapter", "mmproj", "imatrix") or name == "clip":
        what = "a LoRA adapter" if kind == "adapter" else f"llama.cpp's {kind or 'mmproj'} file"
        raise NibbletuneError(f"{header.path} is {what}, and not a language model.")
    if not (family := settings.family_in(header.values)):
        raise NibbletuneError(
            f"{header.path} holds a model of the architecture {name}. GGUF files are read for "
            f"{settings.KNOWN}. Use its original in safetensors."
        )
    return family


def config_of(header: Header) -> Any:
    family, tensors = family_of(header), _text_tensors(header)
    if unknown := {t.type for t in tensors.values()} - FLOATS.keys() - BLOCK_TYPES.keys():
        raise NibbletuneError(
            f"{header.path} has weights in {some_of(sorted(map(str.upper, unknown)))}, which "
            "nibbletune cannot read. Use another file of the model, such as its Q4_K_M or Q3_K_M."
        )
    prefix = f"{family.architecture}."
    values = {k.removeprefix(prefix): v for k, v in header.values.items() if k.startswith(prefix)}
    with _explained(header), _Files() as files:
        small = {n: files.floats(tensors[n]).float() for n in rope.TENSORS if n in tensors}
        config = settings.read(values, {n: t.shape for n, t in tensors.items()}, small, family)
    for role in ("bos", "eos"):
        setattr(config, f"{role}_token_id", _token(header, role, config.vocab_size))
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    sizes = Counter[str]()
    for tensor in tensors.values():
        sizes[tensor.type] += math.prod(tensor.shape)
    config.dtype = FLOATS.get(sizes.most_common(1)[0][0], torch.bfloat16)
    if packed := [tensor for tensor in tensors.values() if tensor.type in BLOCK_TYPES]:
        bits = 8 * sum(t.size for t in packed) / sum(math.prod(t.shape) for t in packed)
        kind = mix_of(header) or packed[-1].type
        config.quantization_config = {"quant_method": METHOD, "type": kind, "bits": bits}
    return config


def mix_of(header: Header) -> str | None:
    """Such as q4_k_m."""
    names = {each.value: each.name for each in gguf.LlamaFileType}
    number = header.values.get("general.file_type")
    name = names.get(number) if isinstance(number, int) else None
    return name and name.partition("_")[2].lower()


def end_tokens(header: Header, words: int) -> list[int]:
    found = (_token(header, role, words) for role in ("eos", "eot", "eom"))
    return list(dict.fromkeys(token for token in found if token is not None))


def weights_of(header: Header) -> dict[str, torch.Tensor | PackedTensor]:
    """By the keys of transformers' language model."""
    config, tensors = config_of(header), _text_tensors(header)
    with _explained(header), torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {key: tensor.shape for key, (_, tensor) in layout.text_parameters(skeleton).items()}
    places, unknown = layout.places_of(shapes, config, family_of(header))
    places = [place.within({name: t.shape for name, t in tensors.items()}) for place in places]
    expected = {name: shape for place in places for name, shape in place.shapes.items()}
    _split_joined(tensors, expected)
    _require_fit(header, config, tensors, expected, unknown)
    with _Files() as files:
        # Some downloaders make the whole file first, and fill it in later.
        for name in expected:
            if name.endswith("attn_norm.weight") and not files.bytes(tensors[name]).any():
                raise damaged(header.path, f"{name} is all zeros")
        return {
            place.key: _weight(header, place, [tensors[name] for name in place.names], files)
            for place in places
        }


def _token(header: Header, role: str, words: int) -> int | None:
    token = header.values.get(f"tokenizer.ggml.{role}_token_id")
    return token if type(token) is int and 0 <= token < words else None


def _text_tensors(header: Header) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in header.tensors.items() if not _TOWERS.fullmatch(name)}


@contextmanager
def _explained(header: Header) -> Iterator[None]:
    try:
        yield
    except (NibbletuneError, MemoryError, OSError):
        raise
    except KeyError as error:
        raise damaged(header.path, f"it has no {error.args[0]}") from None
    except Exception as error:  # a wrong setting can raise any kind
        raise damaged(
            header.path, f"its settings are wrong ({' '.join(str(error).split())})"
        ) from None


def _split_joined(tensors: dict[str, Tensor], expected: dict[str, tuple[int, ...]]) -> None:
    for name in tensors.keys() - expected.keys():
        match = re.fullmatch(r"(blk\.\d+)\.(\w+)\.weight", name)
        parts = [f"{match[1]}.{part}.weight" for part in _JOINED.get(match[2], ())] if match else []
        whole, parts = tensors[name], [part for part in parts if part in expected]
        if sum(expected[part][0] for part in parts) == whole.shape[0]:
            start = tensors.pop(name).start
            for part in parts:
                rows = expected[part][0]
                size, shape = whole.size // whole.shape[0] * rows, (rows, *whole.shape[1:])
                tensors[part] = whole._replace(shape=shape, start=start, size=size)
                start += size


def _require_fit(
    header: Header,
    config: Any,
    tensors: dict[str, Tensor],
    expected: dict[str, tuple[int, ...]],
    unknown: list[str],
) -> None:
    if missing := [*unknown, *(name for name in expected if name not in tensors)]:
        raise damaged(header.path, f"it has no {some_of(missing, 3)}")
    for name, shape in expected.items():
        if [n for n in tensors[name].shape if n != 1] != [n for n in shape if n != 1]:
            found = list(tensors[name].shape)
            raise damaged(header.path, f"{name} is {found}, and its settings say {list(shape)}")

    def is_spare(name: str) -> bool:
        block = re.match(r"blk\.(\d+)\.", name)
        drafts = block and int(block[1]) >= config.num_hidden_layers
        shares = getattr(config, "num_kv_shared_layers", 0) and _OF_SHARED_KEYS.fullmatch(name)
        own = f"{family_of(header).architecture}.nextn_predict_layers"
        return bool((drafts and header.values.get(own)) or shares or name in rope.TENSORS)

    if unused := [name for name in tensors if name not in expected and not is_spare(name)]:
        raise NibbletuneError(
            f"{header.path} has {some_of(unused, 3)}, which {config.architectures[0]} has no place "
            "for, so it would answer otherwise here. Use its original in safetensors."
        )


def _weight(
    header: Header, place: layout.Place, parts: list[Tensor], files: "_Files"
) -> torch.Tensor | PackedTensor:
    shape, kinds = next(iter(place.shapes.values())), {part.type for part in parts}
    if kinds <= FLOATS.keys() or place.row_axis == -1 or place.rule.changes:
        return place.from_file(place.joined([files.floats(part).view(shape) for part in parts]))
    if len(kinds) > 1:
        raise NibbletuneError(
            f"{header.path} has {' and '.join(place.names)} in two types, and they are one matrix "
            "here. Use another file of the model, such as its Q4_K_M."
        )
    data = place.joined([files.bytes(part).view(*shape[:-1], -1) for part in parts])
    matrix = (math.prod(place.whole_shape[:-1]), shape[-1])
    if len(parts) > 1 or place.rule.rows:
        files.release_pages()
    return in_stored_blocks(parts[0].type, matrix, data, place.columns)


class _Files:
    """Each is mapped once. A page takes memory only when it is read, and writing copies it."""

    def __init__(self) -> None:
        self._data: dict[Path, torch.Tensor] = {}
        self._mappings: list[mmap.mmap] = []

    def __enter__(self) -> "_Files":
        return self

    def __exit__(self, *_: object) -> None:
        self.release_pages()

    def release_pages(self) -> None:
        """Or those of rows that were copied into another order would count twice."""
        for mapping in self._mappings if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)

    def bytes(self, tensor: Tensor, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        if tensor.file not in self._data:
            with tensor.file.open("rb") as file:
                if disk := current_disk():
                    self._data[tensor.file] = disk.map(file)
                else:
                    self._mappings.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
                    whole = torch.frombuffer(self._mappings[-1], dtype=torch.uint8)
                    self._data[tensor.file] = whole
        return tensor_in(self._data[tensor.file][tensor.start :][: tensor.size], dtype, [-1])

    def floats(self, tensor: Tensor) -> torch.Tensor:
        if tensor.type in FLOATS:
            return self.bytes(tensor, FLOATS[tensor.type])
        return BLOCK_TYPES[tensor.type].decode(self.bytes(tensor), torch.float32)
