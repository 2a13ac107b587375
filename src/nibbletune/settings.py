"""The settings of a run. Imports no torch, so the command line can show their defaults."""

import json
import re
from collections.abc import Callable
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)

from nibbletune.errors import NibbletuneError

# Each is a module of tasks/. The first is that of any decoder, and the second that of any encoder.
TASKS: tuple[str, ...] = ("causal-lm", "classify", "regress", "tag", "embed", "seq2seq")
TASKS += ("transcribe", "text-to-image")
# Each is a module of objectives/.
OBJECTIVES = ("supervised", "dpo", "kto", "grpo", "distill")
QUANT_TYPES = ("nf4", "fp4", "int8", "nf3", "nf2")
GGUF_TYPES = ("q4_k_m", "q4_0", "q5_k_m", "q6_k", "q8_0", "iq4_nl")
GGUF_UNADAPTED = r".*\.per_layer_model_projection"  # llama.cpp applies no adapter to Gemma 4's
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
DEFAULT_BATCH_SIZE = 8
DEFAULT_MAX_LENGTH = 1024
ALTERNATIVES = (
    ("batch_size", "batch_tokens"),
    ("warmup_steps", "warmup_ratio"),
    ("eval_data", "eval_split"),
    ("eval_every", "evals_per_epoch"),
    ("save_every", "saves_per_epoch"),
)

# What --auto chooses, each with the settings that give it in another way.
CHOSEN_BY_AUTO = {
    "init": ("calibration",),
    "batch_size": ("batch_tokens",),
    "epochs": ("max_steps",),
    "max_steps": ("epochs",),
    "lr": (),
    "head_lr": (),
    "schedule": (),
    "warmup_steps": ("warmup_ratio",),
    "eval_split": ("eval_data",),
    "eval_every": ("evals_per_epoch",),
    "keep_best": (),
}
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+\.?\d*|\.\d+) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?) *"

MODEL_HELP = "A Hub name, a model folder, a run, FILE.gguf, owner/repo:Q4_K_M or ollama:NAME."
GGUF_HELP = f"For GGUF: {', '.join(GGUF_TYPES[:-1])} or {GGUF_TYPES[-1]}."
DATA_HELP = "JSONL, JSON, CSV, TSV, xlsx, Parquet, CoNLL, .txt, a folder or a Hub name. Repeatable."
TASK_HELP = f"The kind of answer: {', '.join(TASKS[:-1])} or {TASKS[-1]}."
OBJECTIVE_HELP = f"What to learn from: {', '.join(OBJECTIVES[:-1])} or {OBJECTIVES[-1]}."
REWARD_HELP = "For grpo: exact, contains, number, json, regex or FILE.py:FUNCTION. Repeatable."
TEMPLATE_HELP = "The chat template: alpaca, chatml, plain, thinking or a Jinja file."
COLUMN_HELP = "The column's name, if it is not a usual one."
PAIR_HELP = "The column of the second text, for pairs."
MEDIA_HELP = "The column of images or sounds, or none to read no images."
IMAGE_SIZE_HELP = "The most pixels on an image's longer side."
LANGUAGE_HELP = "For transcribe: the spoken language, as en or French."
PROMPT_HELP = "The question or caption for images that come with none."
IMAGE_SIZES = range(16, 4097)
DEVICE_HELP = "Where to compute: auto, cpu, cuda, mps or xpu."
DTYPE_HELP = "The kind of number to compute with: auto, float32, bfloat16 or float16."

_Role = Literal[
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "additional_special_tokens",
    "additional_tokens",
]
_BlockSize = Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
_Name = Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name)]
_AnyCase = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)
_Quant = Annotated[Literal["nf4", "fp4", "int8", "nf3", "nf2", "none"] | None, _AnyCase]

_Names = Annotated[
    list[str] | None,
    BeforeValidator(
        lambda names: re.findall(r"[^, ]+", names) if isinstance(names, str) else names
    ),
]


def _tokens(given: Any) -> Any:
    return json.loads(given) if isinstance(given, str) else given


def _with_unit(size: Any) -> Any:
    """A bare number is gigabytes or bytes, whichever it can be."""
    if not re.fullmatch(r"\d+\.?\d*", str(size)) or float(size) >= 10**8:
        return size
    if float(size) >= 256:
        raise ValueError("give a unit, as in 1500MB or 6.5GB")
    return f"{size}GB"


def _in_seconds(span: Any) -> Any:
    """A number from Python is seconds. Typed, it could as well be minutes."""
    if isinstance(span, timedelta):
        return span.total_seconds()
    if not isinstance(span, str):
        return span
    if not re.fullmatch(f"(?:{_SPAN})+", text := span.strip().lower()):
        raise ValueError("give a number with its unit, as in 90s, 30m or 1h30m")
    return sum(float(count) * _SECONDS_IN[unit[0]] for count, unit in re.findall(_SPAN, text))


Size = Annotated[ByteSize, BeforeValidator(_with_unit)]


def flag_for(name: str) -> str:
    """A setting's name, as it is typed on the command line."""
    return "--" + name.replace("_", "-")


def parsed_targets(targets: str | list[str]) -> str | list[str]:
    """A list of names, whether it came as one or as a flag's text; or else a regex."""
    if isinstance(targets, str) and re.fullmatch(r"[\w., ]*", targets):
        return targets.replace(",", " ").split()
    return targets


def data_sets(data: Any) -> list[Any]:
    """The value of a field such as `data`, as a list."""
    return data if isinstance(data, list) else [] if data is None else [data]


def _checked_data(data: Any) -> Any:
    given = data_sets(list(data) if isinstance(data, tuple) else data)
    given = [Path(each) if isinstance(each, str | PathLike) else each for each in given]
    if not all(isinstance(each, Path) or hasattr(each, "column_names") for each in given):
        raise ValueError("give a path, a Hub name, a datasets.Dataset, or a list of those")
    return given if len(given) > 1 else next(iter(given), None)


def given_data_sets(data: Any) -> list[Any]:
    """A function's `data` argument, checked and as a list."""
    try:
        if sets := data_sets(_checked_data(data)):
            return sets
    except ValueError as error:
        raise NibbletuneError(f"For data, {error}.") from None
    raise NibbletuneError("Give some data.")


def known_task(name: str) -> str:
    if name.lower() not in TASKS:
        raise NibbletuneError(f"Unknown task '{name}'. Choose from: {', '.join(TASKS)}.")
    return name.lower()


def known_quant_type(name: object) -> str:
    if (kind := str(name).lower()) not in QUANT_TYPES:
        raise NibbletuneError(
            f"Unknown quantization type '{kind}'. Choose from: {', '.join(QUANT_TYPES)}. "
            f"`merge` and `quantize` also write GGUF in {', '.join(GGUF_TYPES)}. "
            "To use a GGUF file as it is, leave --quant out."
        )
    return kind


def known_gguf_type(name: str) -> str:
    if name.lower() not in GGUF_TYPES:
        raise NibbletuneError(
            f"For GGUF, --quant is one of {', '.join(GGUF_TYPES)}, and not '{name}'. For other "
            "types, leave it out and run llama-quantize on the result."
        )
    return name.lower()


def known_block_size(size: object) -> int:
    if not isinstance(size, int) or size not in get_args(_BlockSize):
        raise NibbletuneError(f"The block size must be a power of two from 32 to 4096, not {size}.")
    return size


def known_dtype(name: str) -> str:
    """As torch spells it."""
    if (spelt := _DTYPES.get(name.lower(), name.lower())) not in _DTYPES.values():
        raise NibbletuneError(f"Unknown dtype '{name}'. Choose auto, float32, bfloat16 or float16.")
    return spelt


def _one_of(names: tuple[str, ...]) -> AfterValidator:
    def checked(name: str | None) -> str | None:
        if name not in (None, *names):
            raise ValueError(f"choose from {', '.join(names)}")
        return name

    return AfterValidator(checked)


def _rewards(given: Any) -> Any:
    return list(given) or None if isinstance(given, list | tuple) else given and [given]


def reward_name(reward: Any) -> str:
    """A function's is in angle brackets, so that no recipe can take it for something to run."""
    return reward if isinstance(reward, str) else f"<{getattr(reward, '__name__', 'function')}>"


def _data_names(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_data_names, data))
    return None if data is None else str(data) if isinstance(data, Path) else type(data).__name__


_Data = Annotated[
    Any, BeforeValidator(_checked_data), PlainSerializer(_data_names, when_used="json")
]


def _flag(default: Any, text: str, shown: str | None = None, **limits: Any) -> Any:
    """`text` is the flag's help, and `shown` says there what the default means."""
    return Field(default, description=text, json_schema_extra={"shown": shown}, **limits)


class _Files(BaseModel):
    model: _Name = Field(description=MODEL_HELP)
    data: _Data = Field(description=DATA_HELP)
    out: Path = Field(description="The folder to write the run to.")
    overwrite: bool = _flag(False, "Replace a result in --out.")
    resume: bool = _flag(False, "Continue from the newest checkpoint.")


class _Automatic(BaseModel):
    auto: bool = _flag(
        False, "Choose the settings that you leave out, and train for as long as it helps."
    )
    time: Annotated[float | None, BeforeValidator(_in_seconds)] = _flag(
        None, "The most time to take, as 30m or 2h. It implies --auto.", "no limit", gt=0
    )


class _Model(BaseModel):
    quant: _Quant = _flag(
        None, "How to quantize the model: nf4, fp4, int8, nf3, nf2 or none.", "nf4, or as stored"
    )
    quant_block_size: _BlockSize = _flag(
        64, "Weights that share one scale: a power of two, 32 to 4096."
    )
    double_quant: bool = _flag(True, "Quantize the scales too.")
    task: Annotated[str | None, _AnyCase, _one_of(TASKS)] = _flag(
        None, TASK_HELP, "what the model and the columns suggest"
    )


_Reward = Annotated[str | Callable[..., Any], PlainSerializer(reward_name, when_used="json")]


class _Objective(BaseModel):
    objective: Annotated[str | None, _AnyCase, _one_of(OBJECTIVES)] = _flag(
        None, OBJECTIVE_HELP, "what the columns and the flags suggest"
    )
    beta: float | None = _flag(
        None,
        "For dpo, kto and grpo: higher stays closer to the starting model.",
        "0.1; for grpo, 0",
        ge=0,
    )
    chosen_column: str | None = _flag(None, COLUMN_HELP)
    rejected_column: str | None = _flag(None, COLUMN_HELP)
    reward: Annotated[list[_Reward] | None, BeforeValidator(_rewards)] = _flag(None, REWARD_HELP)
    generations: int = _flag(8, "For grpo: samples of each prompt.", ge=2, le=1024)
    max_new_tokens: int = _flag(512, "For grpo: the longest sample.", ge=1)
    temperature: float = _flag(
        1.0, "For grpo and distill: higher gives more varied answers.", ge=0.01, le=100
    )
    teacher: _Name | None = _flag(None, "For distill: the model to learn from.")
    teacher_quant: _Quant = _flag(None, "To quantize the teacher, as --quant.", "as stored")


ObjectiveSettings = _Objective


class _Adapter(BaseModel):
    method: Annotated[Literal["lora", "dora", "oft", "boft"], _AnyCase] = _flag(
        "lora", "The kind of adapter: lora, dora, oft or boft."
    )
    rank: int = _flag(16, "The adapter's size. Higher can learn more.", ge=1)
    alpha: float | None = _flag(
        None, "The adapter's effect is scaled by alpha/rank.", "twice the rank", gt=0
    )
    rslora: bool = _flag(False, "Scale by alpha/sqrt(rank).")
    dropout: float = _flag(
        0.0, "The share to leave out at random, against overfitting.", ge=0, lt=1
    )
    targets: str | list[str] = _flag(
        "all-linear", "The layers to adapt: names, as q_proj,v_proj, or a regex."
    )
    target_parameters: _Names = _flag(None, "Experts' weights to adapt, as gate_up_proj,down_proj.")
    modules_to_save: _Names = _flag(None, "Layers to train whole, as lm_head.")
    init: Annotated[Literal["default", "gaussian", "loftq", "calibrated"], _AnyCase] = _flag(
        "default", "How the adapter starts: default, gaussian, loftq or calibrated."
    )
    loftq_iters: int = _flag(1, "Rounds of --init loftq.", ge=1)
    calibration: _Data = _flag(None, "Sample text for --init calibrated.", "--data")
    oft_block_size: int = _flag(32, "The size of a block, for oft and boft.", ge=2)
    butterfly_factor: int = _flag(1, "The number of factors, for boft.", ge=1)


class _Rows(BaseModel):
    encoding: str | None = _flag(None, "The encoding of text files, as cp1252.", "utf-8")
    template: _Name | None = _flag(None, TEMPLATE_HELP, "the model's own")
    prompt_column: str | None = _flag(None, COLUMN_HELP)
    completion_column: str | None = _flag(None, COLUMN_HELP)
    text_column: str | None = _flag(None, COLUMN_HELP)
    pair_column: str | None = _flag(None, PAIR_HELP)
    label_column: str | None = _flag(None, COLUMN_HELP)
    messages_column: str | None = _flag(None, COLUMN_HELP)
    max_length: int | None = _flag(
        None, "The most tokens in an example.", "1024, or the model's limit", ge=2
    )
    special_tokens: Annotated[dict[_Role, str | list[str]] | None, BeforeValidator(_tokens)] = (
        _flag(None, 'For the tokenizer, as JSON: {"eos_token": "<|im_end|>"}.')
    )
    train_on_inputs: bool = _flag(False, "Learn the prompts too.")


class _Media(BaseModel):
    image_size: int | None = _flag(
        None, IMAGE_SIZE_HELP, "the model's own", ge=IMAGE_SIZES[0], le=IMAGE_SIZES[-1]
    )
    language: str | None = _flag(None, LANGUAGE_HELP, "the model's guess")
    prompt: str | None = _flag(None, PROMPT_HELP)
    media_column: str | None = _flag(None, MEDIA_HELP)


class _Optimizer(BaseModel):
    shuffle: bool = _flag(True, "Take the examples in a new order each epoch.")
    batch_size: int | None = _flag(None, "Examples per step.", str(DEFAULT_BATCH_SIZE), ge=1)
    batch_tokens: int | None = _flag(None, "Tokens per step, in place of --batch-size.", ge=1)
    epochs: float = _flag(1, "Passes over the data.", gt=0)
    max_steps: int | None = _flag(None, "Exactly this many steps, in place of --epochs.", ge=0)
    lr: float = _flag(
        2e-4, "The learning rate, at its highest.", "2e-4, or the objective's own", ge=0
    )
    head_lr: float | None = _flag(
        None, "The learning rate of the layer that gives a class, tag or number.", "--lr", ge=0
    )
    schedule: Annotated[Literal["linear", "cosine", "constant"], _AnyCase] = _flag(
        "linear", "How the learning rate falls: linear, cosine or constant."
    )
    warmup_steps: int | None = _flag(
        None, "The first steps, in which the rate rises.", "3% of the steps", ge=0
    )
    warmup_ratio: float | None = _flag(None, "The same, as a share of the steps.", ge=0, lt=1)
    weight_decay: float = _flag(0.0, "How hard weights are pulled towards zero.", ge=0)
    max_grad_norm: float = _flag(1.0, "Larger gradients are clipped to this; 0 for never.", ge=0)
    seed: int = _flag(0, "Fixes every random choice.", ge=0, lt=2**63)


class _Evaluation(BaseModel):
    eval_data: _Data = _flag(None, "Data to score the model on, and never to train on.")
    eval_split: float | None = _flag(None, "Hold out a share or a number of examples.", gt=0)
    eval_every: int | None = _flag(None, "Steps between scores.", "at the end only", ge=1)
    evals_per_epoch: float | None = _flag(None, "Or how often to score in an epoch.", gt=0)
    keep_best: bool = _flag(False, "Write the adapter that scored best.")
    patience: int | None = _flag(
        None, "Stop after this many scores without a better one, and keep the best.", ge=1
    )


class _Checkpoints(BaseModel):
    save_every: int | None = _flag(None, "Steps between checkpoints.", ge=1)
    saves_per_epoch: float | None = _flag(None, "Or how often to save in an epoch.", gt=0)
    save_minutes: float = _flag(10, "The most minutes between checkpoints; 0 for no limit.", ge=0)
    keep_checkpoints: int = _flag(2, "How many to keep, beside the best one.", ge=1)


class _Reporting(BaseModel):
    samples: int = _flag(3, "Answers to show in report.html.", ge=0)
    report_to: _Names = _flag(None, "Trackers, as tensorboard,wandb.")
    export_format: Annotated[Literal["gguf", "gguf-adapter"] | None, _AnyCase] = _flag(
        None, "gguf or gguf-adapter: stop before training if `merge` could not write it."
    )
    push_to_hub: str | None = _flag(None, "The repository to upload to, as you/name.")


class _Machine(BaseModel):
    max_memory: Annotated[ByteSize | None, BeforeValidator(_with_unit)] = _flag(
        None, "The memory to stay within, as 6.5GB.", "what is free"
    )
    shard: bool = _flag(False, "Split the model over torchrun's processes.")
    matmul: Annotated[Literal["auto", "int8", "float"], _AnyCase] = _flag(
        "auto", "auto, int8 or float: whether a CPU computes in faster 8-bit integers."
    )
    device: str = _flag("auto", DEVICE_HELP)
    dtype: str = _flag("auto", DTYPE_HELP)


# pydantic lists the fields of the last base first.
class TrainConfig(
    _Machine,
    _Reporting,
    _Checkpoints,
    _Evaluation,
    _Optimizer,
    _Media,
    _Rows,
    _Adapter,
    _Objective,
    _Model,
    _Automatic,
    _Files,
):
    """Each field is a flag of `nibbletune train`; docs/cli.md describes them."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)

    @model_validator(mode="before")
    @classmethod
    def _time_implies_auto(cls, given: Any) -> Any:
        return {"auto": True} | given if isinstance(given, dict) and given.get("time") else given

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for pair in ALTERNATIVES:
            if all(getattr(self, name) is not None for name in pair):
                first, second = map(flag_for, pair)
                raise ValueError(f"give {first} or {second}, not both")
        if self.data is None:
            raise ValueError("give --data")
        if self.eval_split and self.eval_split > 1 and self.eval_split % 1:
            raise ValueError("--eval-split is a share below 1, or a whole number of examples")
        if self.time and not self.auto:
            raise ValueError("--time is for --auto")
        if (
            self.eval_data is None
            and not self.auto
            and not self.eval_split
            and (self.eval_every or self.evals_per_epoch or self.ends_at_best)
        ):
            raise ValueError(
                "--eval-every, --evals-per-epoch, --keep-best and --patience need --eval-data or "
                "--eval-split"
            )
        return self

    @property
    def ends_at_best(self) -> bool:
        if self.auto:
            return self.keep_best or "keep_best" in self.left_to_auto
        return self.keep_best or self.patience is not None

    @property
    def left_to_auto(self) -> set[str]:
        """A setting that the user gives wins, even if it is the default."""
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        return {
            name
            for name, others in CHOSEN_BY_AUTO.items()
            if self.auto and not given & {name, *others}
        }
