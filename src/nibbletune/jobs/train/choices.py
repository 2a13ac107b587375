"""From a run's settings to the quantization and the adapter that they ask for."""

from typing import Any

from nibbletune.adapters.config import (
    AdapterConfig,
    BOFTConfig,
    LoftQConfig,
    LoraConfig,
    OFTConfig,
)
from nibbletune.adapters.targeting import is_all_linear
from nibbletune.errors import NibbletuneError, log
from nibbletune.hf.gguf_names import is_gguf
from nibbletune.hf.loading import Quant
from nibbletune.hf.quant_config import QuantConfig, stored_settings
from nibbletune.hf.stored_blocks import foreign_settings
from nibbletune.jobs.train.conflicts import check_adapter_settings, check_quant_settings
from nibbletune.kernels.operands import BITS
from nibbletune.models.sources import Source
from nibbletune.settings import GGUF_UNADAPTED, TrainConfig, parsed_targets
from nibbletune.tasks.task import Task


def choose_quant(config: TrainConfig, source: Source, task: Task) -> Quant:
    as_stored = source.record or stored_settings(source.config())
    check_quant_settings(config, as_stored=bool(as_stored))
    if config.init == "loftq" and not source.adapter and foreign_settings(source.config()):
        raise NibbletuneError(
            f"--init loftq needs the float weights, and {source.base} is already quantized."
        )
    if config.quant is None and as_stored:
        return None
    if config.quant == "none":
        return "none"
    if config.quant is None and is_gguf(source.base):
        log.warning(
            f"{source.base} is in float, and is quantized to nf4 for training. For a GGUF adapter "
            "that is exactly the trained model, add --quant none."
        )
    kind = config.quant or task.usual_quant(source)
    return QuantConfig(kind, config.quant_block_size, config.double_quant)


def choose_adapter(config: TrainConfig, source: Source, task: Task) -> AdapterConfig | None:
    """None when the model is a run, whose own adapter is trained further."""
    check_adapter_settings(config, has_adapter=bool(source.adapter))
    if source.adapter:
        return None
    targets = parsed_targets(config.targets)
    common: dict[str, Any] = {"target_modules": targets, "task_type": task.head}
    common |= {"modules_to_save": config.modules_to_save, "exclude_modules": task.untargeted}
    if (
        is_gguf(source.base)
        and is_all_linear(targets)
        and source.config().model_type == "gemma4_text"
    ):
        common["exclude_modules"] = GGUF_UNADAPTED
    if config.method == "oft":
        return OFTConfig(
            oft_block_size=config.oft_block_size, module_dropout=config.dropout, **common
        )
    if config.method == "boft":
        return BOFTConfig(
            boft_block_size=config.oft_block_size,
            boft_n_butterfly_factor=config.butterfly_factor,
            boft_dropout=config.dropout,
            **common,
        )
    alpha = config.alpha or 2 * config.rank
    return LoraConfig(
        r=config.rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=config.dropout,
        use_rslora=config.rslora,
        use_dora=config.method == "dora",
        init_lora_weights=True if config.init in ("default", "calibrated") else config.init,
        loftq_config=_loftq(config, task.usual_quant(source)),
        target_parameters=config.target_parameters,
        **common,
    )


def _loftq(config: TrainConfig, usual: str) -> LoftQConfig | None:
    if config.init != "loftq":
        return None
    return LoftQConfig(BITS[config.quant or usual], config.loftq_iters)
