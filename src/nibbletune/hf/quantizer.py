"""The quantizer plug-in: packs each weight as transformers reads it, or reads packed files.

A layer is swapped when its weight arrives, not beforehand. So a checkpoint's keys decide what is
packed, and a layer that the checkpoint lacks stays float and is initialised as usual.
"""

import re
from collections.abc import Collection
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantizer

from nibbletune import devices
from nibbletune.adapters.whole import is_inside
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats import bitsandbytes
from nibbletune.hf import packed_cache
from nibbletune.hf.classes import label_head_of
from nibbletune.hf.quant_config import METHOD, QuantConfig, as_quant_config
from nibbletune.hf.towers import tower_names
from nibbletune.kernels.operands import BITS
from nibbletune.quant import experts
from nibbletune.quant import model as layers
from nibbletune.quant.layers import (
    as_matrix,
    is_in_blocks,
    plain_type,
    replace_module,
    unpacked,
    weight_of,
    with_packed_weight,
)
from nibbletune.quant.spec import is_skipped, report_unused_skips
from nibbletune.quant.tensor import PackedTensor, quantize_tensor

_KEYS_BY_PATTERN = {rf"\.{re.escape(key)}$": key for key in bitsandbytes.LAYER_KEYS}
_BYTES_BETWEEN_RELEASES = 1 << 29


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: QuantConfig

    # Trainer accepts a quantized model that is not peft's only with both of these.
    is_trainable = True
    is_qat_trainable = True

    def __init__(self, quantization_config: QuantConfig, **kwargs: Any) -> None:
        super().__init__(as_quant_config(quantization_config), **kwargs)
        self.chosen: list[str] = []
        self._parameters: set[str] = set()  # theirs, as the checkpoint's keys are renamed
        self.failures: list[Exception] = []

    def choose_layers(self, model: Any) -> list[str]:
        skipped = self.get_modules_to_not_convert(
            model, self.quantization_config.skip_modules, list(model._keep_in_fp32_modules or ())
        )
        ties = getattr(model, "all_tied_weights_keys", None) or {}
        config, fused = self.quantization_config, experts.fused_parameters(model)
        if label_head_of(type(model).__name__) and not (
            config.skip_modules is not None or self.pre_quantized
        ):
            # transformers spares only the last parameter, which is the bias of such a head.
            skipped.append(re.escape([*dict(model.named_parameters())][-1].rpartition(".")[0]))
        # A block must not reach from one expert into the next.
        uneven = [name for name in fused if fused[name][0].numel() % config.block_size]
        skipped += [re.escape(name.rpartition(".")[0]) for name in uneven]
        self.chosen = [
            name
            for name in layers.float_names(model, config.layer_types)
            if not is_skipped(name, skipped) and f"{name}.weight" not in (*ties, *ties.values())
        ]
        self._parameters = {
            experts.parameter_name(name) if name in fused else f"{name}.weight"
            for name in self.chosen
        }
        return self.chosen

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        chosen = self.choose_layers(model)
        if self.pre_quantized:
            experts.open_experts(model, chosen)
        else:
            report_unused_skips(self.quantization_config.skip_modules, dict(model.named_modules()))
            # The loader would first cast these to the compute dtype, which differs between
            # machines and would change the packed bytes.
            uncast = dict.fromkeys(rf"^{re.escape(name)}$" for name in self._parameters)
            plan_for = model._get_dtype_plan
            model._get_dtype_plan = lambda dtype: uncast | plan_for(dtype)
            if packing := packed_cache.current.get():
                files = kwargs.get("checkpoint_files") or ()
                weights = dict(model.named_parameters(remove_duplicate=False))
                sizes = {name: weights[name].numel() for name in self._parameters}
                with devices.CPU:  # the model is being built on the meta device
                    packing.begin(model, sizes, self.quantization_config, files)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self.failures:
            first, more = self.failures[0], len(self.failures) - 1
            if more and isinstance(first, NibbletuneError):
                raise NibbletuneError(f"{first} {more} more layers failed.")
            raise first
        vars(model).pop("_get_dtype_plan", None)
        if conversions := getattr(model, "_weight_conversions", None):
            # Saving runs these in reverse, but our tensors are already in their stored form.
            model._weight_conversions = [c for c in conversions if not _is_ours(c)]
        devices.release_freed_memory()
        self.describe(model)
        report_weights_left_in_float(model, tower_names(model))

    def describe(self, model: Any) -> None:
        """Makes the config say what the model's layers now are."""
        config, packed = self.quantization_config, layers.packed_layers(model)
        config._compute_dtype = model.dtype
        config._for_bitsandbytes = bitsandbytes.can_hold(packed.values())
        if first := next(iter(packed.values()), None):
            config.type, config.layer_types = first.quant_type, layers.packed_types(model)
            if is_in_blocks(first):
                config.type = layers.commonest_type(packed.values())
            elif config.type != "int8":
                config.block_size, config.double_quant = first.block_size, first.double_quant
        unusual = label_head_of(type(model).__name__) or config.skip_modules is not None
        if unusual or set(self.chosen) != set(packed):
            # bitsandbytes goes by the config, not by the keys.
            left = layers.float_names(model, config.layer_types)
            config.skip_modules = layers.skip_entries(left, list(packed))
        model.num_parameters = partial(_num_parameters, model)

    @property
    def quantized_element_size(self) -> float:
        return BITS[self.quantization_config.type] / 8

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._parameters

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def get_weight_conversions(self) -> list[WeightConverter]:
        if not self.pre_quantized:
            return []
        return [WeightConverter(list(_KEYS_BY_PATTERN), ".weight", [_ReadPacked(self)])]

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state, packed = model.state_dict(), layers.packed_layers(model)
        if any(map(is_in_blocks, packed.values())):
            raise NibbletuneError(
                "These weights are in another tool's blocks, and its files already hold them. "
                "Save an adapter on them, or call dequantize_model first."
            )
        for name, layer in packed.items():
            for part, _ in layer.named_parameters():
                if part != "bias":
                    del state[f"{name}.{part}"]
        return state | bitsandbytes.write_layers(packed, self.quantization_config.storage_dtype), {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        layers.dequantize_layers(model, dtype or model.dtype)
        experts.close_experts(model)
        return model

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        vars(model).pop("num_parameters", None)
        for module in model.modules():
            if hasattr(module, "config"):
                vars(module.config).pop("_is_quantized", None)


class _LoadStep(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self.hf_quantizer = quantizer  # under this name, it keeps the loader from casting inputs

    def __deepcopy__(self, memo: object) -> Self:
        return self  # the loader copies each step, and failures must reach the one quantizer

    def convert(
        self,
        inputs: dict[str, Any],
        *,
        model: nn.Module,
        full_layer_name: str,
        missing_keys: set[str],
        **kwargs: Any,
    ) -> dict[str, torch.Tensor]:
        name = experts.layer_name(full_layer_name)
        experts.open_experts(model, [name])
        try:
            weight = self.load(model, name, inputs)
            if isinstance(weight, PackedTensor):
                _install(model, name, weight)
                missing_keys.discard(full_layer_name)
                return {}
        except (NibbletuneError, OSError, MemoryError, RuntimeError) as error:
            # Raised here, it would come out as a long report that hides the cause.
            self.hf_quantizer.failures.append(error.with_traceback(None))
            missing_keys.discard(full_layer_name)
            weight = torch.empty_like(model.get_parameter(f"{name}.weight"), device="cpu")
        return {f"{name}.weight": weight}

    def load(
        self, model: nn.Module, name: str, inputs: dict[str, Any]
    ) -> torch.Tensor | PackedTensor:
        raise NotImplementedError


def _install(model: nn.Module, name: str, weight: PackedTensor) -> None:
    layer = model.get_submodule(name)
    if not plain_type(layer) or weight_of(layer).shape != weight.shape:
        raise NibbletuneError(
            f"{name}.weight is {list(weight.shape)} in the checkpoint, which does not fit "
            f"the layer that config.json describes: {layer}."
        )
    replace_module(model, name, with_packed_weight(layer, weight))


class _Quantize(_LoadStep):
    _read = 0

    def load(self, model: nn.Module, name: str, inputs: dict[str, Any]) -> PackedTensor:
        (weight,) = inputs.values()
        weight = weight[0] if isinstance(weight, list) else weight
        pack = partial(self._pack, model, name, weight)
        packing = packed_cache.current.get()
        return packing.layer(name, weight.numel(), pack) if packing else pack()

    def _pack(self, model: nn.Module, name: str, weight: torch.Tensor) -> PackedTensor:
        weight = as_matrix(model.get_submodule(name), weight)
        spec = self.hf_quantizer.quantization_config
        self._read += weight.nbytes
        if self._read > _BYTES_BETWEEN_RELEASES:
            self._read = 0
            devices.release_freed_memory()
        return quantize_tensor(weight, spec, f"{name}.weight")


class _ReadPacked(_LoadStep):
    def load(
        self, model: nn.Module, name: str, inputs: dict[str, Any]
    ) -> torch.Tensor | PackedTensor:
        tensors = {_KEYS_BY_PATTERN[pattern]: found[0] for pattern, found in inputs.items()}
        expected: Any = model.get_submodule(name).weight
        if bitsandbytes.is_packed_layer(tensors):
            return bitsandbytes.read_layer(name, tensors, expected.dtype)
        if tensors["weight"].shape != expected.shape or not tensors["weight"].is_floating_point():
            raise NibbletuneError(f"{name}.weight has the wrong shape, or lacks its scales.")
        return tensors["weight"].to(expected.dtype)


def _is_ours(conversion: object) -> bool:
    return any(isinstance(step, _LoadStep) for step in getattr(conversion, "operations", ()))


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """transformers' own would count the bytes of a packed weight."""
    tables = [m for m in model.modules() if isinstance(unpacked(m), nn.Embedding)]
    whole, left_out = map(
        layers.count_parameters, (model, nn.ModuleList(tables * exclude_embeddings))
    )
    return whole.trainable - left_out.trainable if only_trainable else whole.total - left_out.total


def report_weights_left_in_float(model: nn.Module, towers: Collection[str] = ()) -> None:
    """Embeddings, towers and skipped layers should stay float. Other large weights are news."""
    left = {
        f"{name}.{part}": weight.numel()
        for name, module in model.named_modules()
        if not (plain_type(module) == "linear" or isinstance(module, nn.Embedding))
        and not is_inside(name, towers)
        for part, weight in module.named_parameters(recurse=False)
        if weight.dim() > 1 and weight.is_floating_point()
    }
    count = layers.count_parameters(model)
    if sum(left.values()) > count.total / 20:
        log.warning(
            f"{sum(left.values()) / count.total:.0%} of the weights stay in float, because "
            f"QuantConfig.layer_types does not cover them: {some_of(left, shown=3)}. Experts are "
            "covered only in the usual layout, and if the block size divides each one's size."
        )
    elif not count.quantized:
        log.warning("No layer was quantized: all of them are skipped.")
