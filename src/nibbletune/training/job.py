"""The train job: settings in, a run folder out."""

import json
import re
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch

from nibbletune import devices, kernels
from nibbletune.adapters.config import LoraConfig, TaskType
from nibbletune.adapters.targeting import is_all_linear
from nibbletune.api.loading import load_source
from nibbletune.api.peft_model import get_peft_model, set_adapter_trainable, write_adapter
from nibbletune.api.sources import Source, resolve
from nibbletune.data.records import Columns
from nibbletune.errors import NibbletuneError
from nibbletune.formats.output import new_result
from nibbletune.formats.run import METRICS_FILE
from nibbletune.hf.loading import Quant
from nibbletune.hf.quant_config import QuantConfig
from nibbletune.progress import say
from nibbletune.quant.model import count_parameters
from nibbletune.training.config import TrainConfig
from nibbletune.training.evaluation import score
from nibbletune.training.inputs import choose_max_length, read_data
from nibbletune.training.loop import StepMetrics, run_steps
from nibbletune.training.loss import summed_loss
from nibbletune.training.packing import plan_steps

_ADAPTER_SETTINGS = {"rank", "alpha", "rslora", "dropout", "targets", "init"}
_BLOCK_SETTINGS = {"quant_block_size", "double_quant"}
_NAME_LIST = re.compile(r"[\w., ]+")  # anything else is a regex


@dataclass(frozen=True)
class TrainResult:
    out: str
    steps: int
    tokens: int  # prompts and answers; there is no padding
    seconds: float
    tokens_per_second: float
    peak_memory_mb: float
    train_loss: float | None  # the mean over every supervised token of the run
    eval_loss: float | None
    backend: str
    device: str
    dtype: str


def train(config: TrainConfig) -> TrainResult:
    """Trains an adapter and writes the run to `config.out`."""
    device = devices.choose_device(config.device)
    dtype = devices.choose_dtype(config.dtype, device)
    backend = kernels.backend_for(torch.empty(0, device=device)).name
    source = resolve(config.model)
    model_config, tokenizer = source.config(), source.tokenizer()
    quant, adapter = _quant(config, source, model_config), _adapter(config, source)
    length = choose_max_length(config.max_length, model_config)
    columns = Columns(config.prompt_column, config.completion_column, config.text_column)

    with new_result(config.out, overwrite=config.overwrite, inputs=source.folders()) as stage:
        examples = read_data(config.data, tokenizer, model_config, length, columns).examples
        held_out = None
        if config.eval_data:
            template = tokenizer.chat_template
            held_out = read_data(config.eval_data, tokenizer, model_config, length, columns)
            if tokenizer.chat_template != template:
                raise NibbletuneError("--eval-data holds conversations, and --data does not.")
        steps = plan_steps(examples, config)

        model = load_source(source, quant=quant, task=config.task, device=device, dtype=dtype)
        torch.manual_seed(config.seed)
        if adapter:
            get_peft_model(model, adapter)
        set_adapter_trainable(model, True)
        count = count_parameters(model)
        say(
            f"{count.trainable:,} trainable and {count.quantized:,} quantized of {count.total:,} "
            f"parameters; {devices.dtype_name(dtype)} on {device} ({backend})"
        )

        history: list[StepMetrics] = []
        with summed_loss(model) as loss_of, (stage / METRICS_FILE).open("w") as metrics:
            start = time.perf_counter()
            for step in run_steps(loss_of, steps, config):
                history.append(step)
                print(json.dumps(asdict(step)), file=metrics, flush=True)
            seconds = time.perf_counter() - start
            eval_loss = score(loss_of, held_out.examples).loss if held_out else None
            if held_out:
                print(json.dumps({"step": len(steps), "eval_loss": eval_loss}), file=metrics)

        used = {"max_length": length, "device": str(device), "dtype": devices.dtype_name(dtype)}
        unused = {"out", "overwrite"} | (set() if adapter else _ADAPTER_SETTINGS)
        write_adapter(
            model, stage, config.out, config.model_dump(mode="json", exclude=unused) | used
        )
        tokenizer.save_pretrained(stage)

    tokens = sum(step.tokens for step in history)
    targets = sum(step.supervised_tokens for step in history)
    summed = sum(step.loss * step.supervised_tokens for step in history)
    return TrainResult(
        out=str(config.out),
        steps=len(history),
        tokens=tokens,
        seconds=seconds,
        tokens_per_second=tokens / seconds,
        peak_memory_mb=devices.peak_memory_mb(device),
        train_loss=summed / targets if targets else None,
        eval_loss=eval_loss,
        backend=backend,
        device=str(device),
        dtype=devices.dtype_name(dtype),
    )


def _refuse(config: TrainConfig, settings: set[str], reason: str) -> None:
    given = [name for name in sorted(settings) if getattr(config, name) != _default(name)]
    if given:
        raise NibbletuneError(f"{', '.join(given)} cannot be set here: {reason}.")


def _default(name: str) -> Any:
    return TrainConfig.model_fields[name].default


def _quant(config: TrainConfig, source: Source, model_config: Any) -> Quant:
    as_stored = source.record or getattr(model_config, "quantization_config", None)
    if config.quant is None and as_stored:
        _refuse(config, _BLOCK_SETTINGS, f"{config.model} is used as stored")
        return None
    if config.quant == "none":
        _refuse(config, _BLOCK_SETTINGS, "nothing is quantized")
        return "none"
    return QuantConfig(config.quant or "nf4", config.quant_block_size, config.double_quant)


def _adapter(config: TrainConfig, source: Source) -> LoraConfig | None:
    """None when the model is a run, whose own adapter is trained further."""
    if source.adapter:
        _refuse(config, _ADAPTER_SETTINGS, f"{config.model} already has an adapter")
        return None
    targets = config.targets
    if isinstance(targets, str) and not is_all_linear(targets) and _NAME_LIST.fullmatch(targets):
        targets = targets.replace(",", " ").split()
    alpha = config.alpha or 2 * config.rank
    return LoraConfig(
        r=config.rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=config.dropout,
        use_rslora=config.rslora,
        target_modules=targets,
        init_lora_weights="gaussian" if config.init == "gaussian" else True,
        task_type=TaskType.CAUSAL_LM,
    )
