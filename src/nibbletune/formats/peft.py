"""peft adapter folders."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from nibbletune.adapters.config import CONFIG_CLASSES, AdapterConfig, BOFTConfig, LoraConfig
from nibbletune.errors import NibbletuneError
from nibbletune.formats import file_names
from nibbletune.formats.mapped import MappedFile
from nibbletune.quant.storage import current_disk

CONFIG_FILE = file_names.ADAPTER_CONFIG
WEIGHTS_FILE = "adapter_model.safetensors"

_KEY_PREFIX = "base_model.model."
_CHECKSUM_KEY = "nibbletune_sha256"
_CONVENTIONS_OF = "0.22.0"  # peft reads tensors differently when this is older or missing
# These have no bearing on what a stored adapter computes.
_INERT_OPTIONS = {
    "auto_mapping",
    "eva_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
}
_INITS_THAT_LEAVE_THE_BASE = ("eva", "orthogonal")


def write_adapter(folder: Path, config: AdapterConfig, tensors: Mapping[str, torch.Tensor]) -> str:
    """Returns the checksum of the tensors."""
    # Copies, since a file cannot hold one tensor under two names.
    stored = {
        _KEY_PREFIX + key: tensor.detach().to(
            "cpu", memory_format=torch.contiguous_format, copy=True
        )
        for key, tensor in tensors.items()
    }
    checksum = checksum_of(without_prefix(stored))
    save_file(stored, folder / WEIGHTS_FILE, metadata={"format": "pt", _CHECKSUM_KEY: checksum})
    _sort_metadata(folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(config_text(config))
    return checksum


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in any order, and equal adapters should have equal bytes."""
    with path.open("r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        entries = re.compile(rb'"__metadata__":\{(.*?)\}').search(header)
        assert entries
        file.seek(8 + entries.start(1))
        file.write(b",".join(sorted(entries[1].split(b","))))


def checksum_of(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def config_text(config: AdapterConfig) -> str:
    if isinstance(config, LoraConfig) and config.loftq_config:  # or peft would run LoftQ again
        config = replace(config, init_lora_weights=True, loftq_config=None)
    options = asdict(config) | {
        "peft_type": config.peft_type,
        "peft_version": _CONVENTIONS_OF,
        "inference_mode": True,
    }
    options.pop("loftq_config", None)
    # Keys stay unsorted: the first rank or alpha pattern to match wins. Sets become lists.
    return json.dumps(options, indent=2, default=sorted) + "\n"


def read_config(folder: Path) -> AdapterConfig:
    path = folder / CONFIG_FILE
    try:
        options = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise NibbletuneError(f"{path} is not an adapter config: {error}") from None
    method = str(options.pop("peft_type", None))
    if method not in CONFIG_CLASSES:
        raise NibbletuneError(
            f"{folder} holds a {method} adapter; nibbletune reads LoRA, DoRA, OFT and BOFT."
        )
    if options.get("init_lora_weights") in _INITS_THAT_LEAVE_THE_BASE:
        options["init_lora_weights"] = True
    if options.get("init_lora_weights") == "loftq":
        raise NibbletuneError(
            f"{folder} is right only on the base that peft's LoftQ made for it. Load that base, "
            f"and set init_lora_weights to true in {CONFIG_FILE}."
        )
    options.pop("loftq_config", None)
    if method == "OFT":
        _require_current_oft(options, folder)
    known = {field.name for field in fields(CONFIG_CLASSES[method])}
    if used := [key for key in options.keys() - known - _INERT_OPTIONS if options[key]]:
        raise NibbletuneError(f"{path}: nibbletune does not implement {', '.join(sorted(used))}.")
    try:
        return CONFIG_CLASSES[method](
            **{key: value for key, value in options.items() if key in known}
        )
    except (NibbletuneError, TypeError) as error:
        raise NibbletuneError(f"{path}: {error}") from None


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Keyed by the adapted model's own parameter names."""
    return read_with_checksum(folder)[0]


def read_with_checksum(folder: Path) -> tuple[dict[str, torch.Tensor], str | None]:
    """The checksum is in the file, so a tool that saves the tensors again drops it."""
    with _opened(folder) as file:
        source = MappedFile(file, folder / WEIGHTS_FILE, disk) if (disk := current_disk()) else file
        tensors = without_prefix({key: source.get_tensor(key) for key in file.keys()})  # noqa: SIM118
        checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
    if checksum and checksum != checksum_of(tensors):
        raise damaged(folder, "its checksum does not match")
    return tensors, checksum


def damaged(folder: Path, cause: object) -> NibbletuneError:
    return NibbletuneError(
        f"{folder / WEIGHTS_FILE} is damaged or cut short ({cause}). Copy or download it again."
    )


@contextmanager
def _opened(folder: Path) -> Iterator[Any]:
    path = folder / WEIGHTS_FILE
    if not path.exists():
        raise NibbletuneError(
            f"{path} is missing. An adapter_model.bin is a pickle and is not loaded; "
            "save the adapter again as safetensors."
        )
    try:
        with safe_open(path, framework="pt", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise damaged(folder, error) from None


def _require_current_oft(options: Mapping[str, Any], folder: Path) -> None:
    release = tuple(int(part) for part in re.findall(r"\d+", str(options.get("peft_version")))[:2])
    if "oft_block_size" not in options or (options.get("use_cayley_neumann") and release < (0, 18)):
        raise NibbletuneError(
            f"{folder} is from a peft before 0.18, whose OFT computed something else. "
            "Merge it with that release."
        )


def as_its_tensors_say(config: AdapterConfig, tensors: Mapping[str, torch.Tensor]) -> AdapterConfig:
    """Without its CUDA extension, peft trains one butterfly factor, whatever the config says."""
    factors = {len(tensor) for key, tensor in tensors.items() if key.endswith(".boft_R")}
    if isinstance(config, BOFTConfig) and factors == {1}:
        return replace(config, boft_n_butterfly_factor=1)
    return config


def is_adapter_state(state: Mapping[str, Any]) -> bool:
    return bool(state) and all(key.startswith(_KEY_PREFIX) for key in state)


def without_prefix(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key.removeprefix(_KEY_PREFIX): tensor for key, tensor in state.items()}


def wrapped_key(name: str, *, token_rows: bool) -> str:
    """The key of a base's own tensor, in a layer that has an adapter."""
    layer, _, part = name.rpartition(".")
    return f"{layer}{'.token_adapter' * token_rows}.base_layer.{part}"


def unwrapped_key(key: str) -> str:
    return re.sub(r"(\.token_adapter)?\.base_layer(?=\.\w+$)", "", key)


def stored_label_count(folder: Path) -> int | None:
    """The height of a classifier's last layer. peft does not record the labels."""
    last_layer = re.compile(r"(classifier|classifier\.out_proj|classifier\.1|score)\.weight")
    tensors = read_tensors(folder)
    return next((len(tensors[key]) for key in tensors if last_layer.fullmatch(key)), None)


def names_a_text_model(folder: Path) -> bool:
    """Whether the adapter was made on a model with towers, and not on its text part alone."""
    with _opened(folder) as file:
        return any(re.search(r"\.(language|text)_model\.", key) for key in file.keys())  # noqa: SIM118


def write_trainer_index(folder: Path, subfolder: str, model_keys: Iterable[str]) -> None:
    """Trainer resumes a model that is not peft's from the files that this index names.

    It lists every key, or Trainer would warn that the frozen base is missing.
    """
    weight_map = dict.fromkeys(model_keys, Path(subfolder, WEIGHTS_FILE).as_posix())
    index = json.dumps({"metadata": {}, "weight_map": weight_map})
    (folder / "model.safetensors.index.json").write_text(index)
