"""Loading a base model and its tokenizer through transformers."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from transformers import modeling_utils

from nibbletune import devices
from nibbletune.adapters.config import TaskType
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats import cache
from nibbletune.formats.run import BaseRecord
from nibbletune.hf import stored_blocks
from nibbletune.hf.absent_towers import towers_may_be_absent
from nibbletune.hf.classes import LABEL_HEADS, model_class, without_weights
from nibbletune.hf.diffusion import layout as diffusion_layout
from nibbletune.hf.diffusion.denoiser import load_denoiser
from nibbletune.hf.downloads import if_downloaded
from nibbletune.hf.gguf_names import gguf_file, is_gguf
from nibbletune.hf.hub import why_not_served
from nibbletune.hf.loaded_models import dequantize_model
from nibbletune.hf.media_models import is_pipeline
from nibbletune.hf.packed_cache import cached_packing
from nibbletune.hf.quant_config import QuantConfig, adopt_stored_quantization
from nibbletune.hf.saving import remember_unloaded_tensors
from nibbletune.hf.weight_files import identify, reading_tensor_by_tensor, stored_file
from nibbletune.quant.layers import LOADED_MARK
from nibbletune.quant.storage import current_disk
from nibbletune.quant.tensor import require_finite

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
# What each load may read of a model on the Hub.
_CONFIG_FILES = r"config.*\.json|.*\.py"
_MODEL_FILES = rf"{_CONFIG_FILES}|(adapter|generation)_config\.json|(?!consolidated).*safetensors.*"
_TOKENIZER_FILES = rf"{_CONFIG_FILES}|[^/]*(token|vocab|merges|tekken|bpe|dict|\.model|\.spm)[^/]*"
_TOKENIZER_FILES += r"|.*\.jinja"
# Any other option of from_pretrained might change which weights are packed, or their values.
_CACHEABLE_OPTIONS = {*HUB_OPTIONS, "attn_implementation", "device_map", "ignore_mismatched_sizes"}
_CACHEABLE_OPTIONS |= {"quantization_config", "trust_remote_code", "use_kernels", "use_safetensors"}

_ONLY_FOR_MASKING = "masked_spec_embed"  # which the published wav2vec2 lacks, and we never use

# None: as stored. "none": float.
Quant = QuantConfig | Literal["none"] | None


def load_base(
    source: str,
    *,
    quant: Quant,
    head: TaskType | None,
    device: torch.device,
    dtype: torch.dtype | None,
    architecture: str | None = None,
    head_follows: bool = False,
    uncast: bool = False,
    **options: Any,
) -> tuple[Any, BaseRecord]:
    """A dtype of None is the config's. With `uncast`, each tensor keeps the one that it has.

    `head_follows` says that an adapter will bring whatever the checkpoint lacks of the head.
    """
    # `use_kernels` would fetch and run code from the Hub.
    options = {"use_safetensors": True, "use_kernels": False, "trust_remote_code": False} | options
    config, options = _load_config(source, options)
    if is_pipeline(config):
        base = BaseRecord(source=source, revision=options.get("revision"))
        spec = quant if isinstance(quant, QuantConfig) else None
        return load_denoiser(base, config, spec, device, dtype)
    in_blocks = stored_blocks.foreign_settings(config)
    if in_blocks and isinstance(quant, QuantConfig):
        raise _already_quantized(source, stored_blocks.name_of(in_blocks), quant)
    stored = None if in_blocks else adopt_stored_quantization(config)
    if stored and isinstance(quant, QuantConfig):
        _check_same_quantization(source, stored, quant)
    elif isinstance(quant, QuantConfig):
        options["quantization_config"] = quant
    options.setdefault("device_map", {"": device})
    options["ignore_mismatched_sizes"] = True  # so that the error below can name them

    headless = head == TaskType.FEATURE_EXTRACTION
    may_be_new = head in LABEL_HEADS or headless or head_follows  # of the head and the pooler
    chosen = model_class(config, head, architecture)
    skeleton = (in_blocks or is_gguf(source)) and without_weights(config, head, architecture)
    is_local = Path(source).is_dir()
    located = str(Path(source, options.get("subfolder", "")).resolve()) if is_local else source
    try:
        with ExitStack() as loading:
            is_cached = not (stored or is_gguf(source)) and _may_use_cache(options)
            packing = loading.enter_context(cached_packing(located)) if is_cached else None
            through = packing.around if packing else None
            files = loading.enter_context(
                reading_tensor_by_tensor(as_floats=not stored, through=through)
            )
            loading.enter_context(_load_report(shown=not may_be_new))
            loading.enter_context(towers_may_be_absent(config))
            if uncast:
                loading.enter_context(_keeping_stored_dtypes())
            pad = take_pad_without_row(config)
            if skeleton:
                hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
                read = stored_blocks.read_stored(source, config, skeleton, hub)
                exact = torch.float32 if uncast else None  # what blocks decode to
                model, report = stored_blocks.build(read, skeleton, dtype or exact, **options)
                record = read.record
            else:
                options |= _if_downloaded(source, options, _MODEL_FILES)
                model, report = chosen.from_pretrained(
                    source,
                    config=config,
                    dtype=dtype or "auto",
                    output_loading_info=True,
                    **options,
                )
                record = identify(located, files)
            _require_weights(model, report, source, may_be_new=may_be_new, headless=headless)
            for name, weight in model.named_parameters():
                known = weight.is_meta or (packing and packing.is_known_finite(weight))
                if weight.is_floating_point() and not known:
                    require_finite(weight, f"{name} (as {weight.dtype})")
    except TypeError as error:
        option = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not option or option[1] not in options:
            raise
        raise NibbletuneError(
            f"Neither nibbletune nor transformers takes {option[1]}= for this model. Leave it out."
        ) from None
    except SafetensorError as error:
        raise NibbletuneError(
            f"A weights file of {source} is damaged or cut short ({error}). Download or copy it "
            "again; in a git clone, run `git lfs pull`."
        ) from None
    except OSError as error:
        hint = " Pickled .bin weights are not loaded." * ("model.safetensors" in str(error))
        raise NibbletuneError(f"Cannot load {source}: {why_not_served(error)}{hint}") from error
    if pad is not None:
        model.config.get_text_config().pad_token_id = pad
    kind = stored_blocks.name_of(in_blocks) if in_blocks else stored and stored.type
    if kind and quant == "none":
        log.warning(f"{source} is stored as {kind}; using its decoded weights as floats.")
        dequantize_model(model)
    remember_unloaded_tensors(model, files)
    return model, record.with_head(head)


def _require_weights(
    model: Any, report: dict[str, Any], source: str, *, may_be_new: bool, headless: bool
) -> None:
    missing = sorted(report["missing_keys"])
    for name in [name for name in missing if name.endswith(_ONLY_FOR_MASKING)]:
        vars(model.get_parameter(name).requires_grad_(False).zero_())[LOADED_MARK] = True
        missing.remove(name)
    misshapen = sorted(name for name, *_ in report["mismatched_keys"])
    if may_be_new:
        backbone = "" if headless else f"{model.base_model_prefix}."
        missing, misshapen = (
            [key for key in keys if key.startswith(backbone) and ".pooler." not in f".{key}"]
            for keys in (missing, misshapen)
        )
    if missing:
        raise NibbletuneError(
            f"{source} has no weights for {some_of(missing)}, which {type(model).__name__} needs."
        )
    if misshapen:
        raise NibbletuneError(f"{source}: config.json gives other shapes for {some_of(misshapen)}.")


def _may_use_cache(options: dict[str, Any]) -> bool:
    """Mapping serves only weights that stay in the CPU's memory. A model's own code may change."""
    return (
        "quantization_config" in options
        and options.keys() <= _CACHEABLE_OPTIONS
        and options["device_map"] == {"": devices.CPU}
        and not (options["trust_remote_code"] or current_disk())
        and cache.limit() > 0
    )


def _if_downloaded(source: str, options: dict[str, Any], files: str) -> dict[str, bool]:
    """Whoever gives options for the Hub gets transformers' own way of asking it."""
    if any(key in options for key in HUB_OPTIONS if key != "revision"):
        return {}
    return if_downloaded(source, options.get("revision"), files)


def take_pad_without_row(config: Any) -> int | None:
    """Removes a pad token that has no row until an adapter brings one, and returns it."""
    text = config.get_text_config()
    pad = getattr(text, "pad_token_id", None)
    if not isinstance(pad, int) or pad < getattr(text, "vocab_size", pad + 1):
        return None
    text.pad_token_id = None
    return pad


def load_tokenizer(source: str, revision: str | None = None) -> Any:
    if is_gguf(source):
        from nibbletune.formats.gguf import header  # slow to import
        from nibbletune.formats.gguf import tokenizer as stored

        return stored.tokenizer_of(header.read_header(gguf_file(source, revision)))
    offline = if_downloaded(source, revision, _TOKENIZER_FILES)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False, **offline
        )
    except Exception as error:  # a damaged file can raise any kind
        raise NibbletuneError(
            f"Cannot load a tokenizer from {source}: {why_not_served(error)}"
        ) from error
    if offline:  # it is saved with the tokenizer, whose files must not depend on the cache
        tokenizer.init_kwargs["local_files_only"] = False
    # Given a folder with no tokenizer files, transformers can build one with no words in it.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise NibbletuneError(f"{source} has no tokenizer files.")
    if not tokenizer.chat_template:  # a model that takes images may leave it to its processor
        file = stored_file(BaseRecord(source=source, revision=revision), PROCESSOR_TEMPLATE_FILE)
        tokenizer.chat_template = file and json.loads(Path(file).read_bytes()).get("chat_template")
    return tokenizer


def load_config(source: str, revision: str | None = None, **options: Any) -> Any:
    return _load_config(source, {"revision": revision, "trust_remote_code": False, **options})[0]


def stored_dtype(model: Any) -> torch.dtype:
    """Of a model that was loaded with no dtype. The config of a denoiser names none."""
    return getattr(model.config, "dtype", None) or model.dtype


def sees_later_tokens(config: Any) -> bool:
    """True of encoders such as BERT, though transformers has a causal class for them."""
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    causal = (config.architectures or [""])[0].endswith(("ForCausalLM", "LMHeadModel"))
    return masked and not causal and not getattr(config, "is_decoder", False)


def context_length(config: Any) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def _load_config(source: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the caller's overrides applied, and the options that remain."""
    if "config" in options:
        options = dict(options)
        return options.pop("config"), options
    shared = {key: options[key] for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
    try:
        if is_gguf(source):
            config, unused = _gguf_config(source, options, shared)
        else:
            offline = _if_downloaded(source, options, _CONFIG_FILES)
            config, unused = transformers.AutoConfig.from_pretrained(
                source, return_unused_kwargs=True, **options, **offline
            )
    except NibbletuneError:
        raise
    except Exception as error:  # a damaged file can raise any kind
        if pipeline := diffusion_layout.read_config(source, options.get("revision")):
            return pipeline, shared
        raise NibbletuneError(f"Cannot load {source}: {why_not_served(error)}") from error
    return config, {key: value for key, value in unused.items() if key in options} | shared


def _gguf_config(
    source: str, options: dict[str, Any], shared: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    from nibbletune.formats.gguf import header, reading  # slow to import

    config = reading.config_of(header.read_header(gguf_file(source, options.get("revision"))))
    changes = {key: value for key, value in options.items() if key not in shared}
    config, unused = type(config).from_dict(config.to_dict(), return_unused_kwargs=True, **changes)
    config.name_or_path = source
    return config, unused


def _already_quantized(source: str, kind: str, wanted: QuantConfig) -> NibbletuneError:
    return NibbletuneError(
        f"{source} is already quantized to {kind}. "
        f"Use it as stored, or start from the float model to get {wanted.type}."
    )


def _check_same_quantization(source: str, stored: QuantConfig, wanted: QuantConfig) -> None:
    if stored.type != wanted.type:
        raise _already_quantized(source, stored.type, wanted)
    log.warning(f"{source} is already quantized; its own block size and scales are used.")


@contextmanager
def _load_report(*, shown: bool) -> Iterator[None]:
    """It would warn of an untrained head, just before an adapter brings or trains it."""

    def passes(record: logging.LogRecord) -> bool:
        return shown or "LOAD REPORT" not in record.getMessage()

    modeling_utils.logger.addFilter(passes)
    try:
        yield
    finally:
        modeling_utils.logger.removeFilter(passes)


@contextmanager
def _keeping_stored_dtypes() -> Iterator[None]:
    """A checkpoint may hold float32 tensors beside the 16 bits that its config names."""
    original = transformers.PreTrainedModel._get_dtype_plan
    transformers.PreTrainedModel._get_dtype_plan = lambda *_: {"^": None}
    try:
        yield
    finally:
        transformers.PreTrainedModel._get_dtype_plan = original
