"""The settings of a run. Imports no torch, so the command line can show their defaults."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

DEFAULT_BATCH_SIZE = 8
DEFAULT_MAX_LENGTH = 1024

_Name = Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name)]
_AnyCase = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)


class TrainConfig(BaseModel):
    """Each field is a flag of `nibbletune train`; docs/cli.md describes them."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)

    model: _Name
    data: Path
    out: Path
    overwrite: bool = False

    # None: nf4 for a float model; as stored for a packed checkpoint or a run.
    quant: Annotated[Literal["nf4", "fp4", "int8", "nf3", "nf2", "none"] | None, _AnyCase] = None
    quant_block_size: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096] = 64
    double_quant: bool = True

    task: Annotated[Literal["causal-lm", "classify"] | None, _AnyCase] = None  # as stored
    method: Annotated[Literal["lora", "dora", "oft", "boft"], _AnyCase] = "lora"
    rank: int = Field(default=16, ge=1)
    alpha: float | None = Field(default=None, gt=0)
    rslora: bool = False
    dropout: float = Field(default=0.0, ge=0, lt=1)
    targets: str | list[str] = "all-linear"
    init: Annotated[Literal["default", "gaussian", "loftq"], _AnyCase] = "default"
    loftq_iters: int = Field(default=1, ge=1)
    oft_block_size: int = Field(default=32, ge=2)
    butterfly_factor: int = Field(default=1, ge=1)

    eval_data: Path | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    max_length: int | None = Field(default=None, ge=2)
    shuffle: bool = True

    batch_size: int | None = Field(default=None, ge=1)
    batch_tokens: int | None = Field(default=None, ge=1)
    epochs: float = Field(default=1, gt=0)
    max_steps: int | None = Field(default=None, ge=0)
    lr: float = Field(default=2e-4, ge=0)
    schedule: Annotated[Literal["linear", "cosine", "constant"], _AnyCase] = "linear"
    warmup_steps: int | None = Field(default=None, ge=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**63)

    device: str = "auto"
    dtype: str = "auto"

    @model_validator(mode="after")
    def _one_batch_measure(self) -> Self:
        if self.batch_size and self.batch_tokens:
            raise ValueError("give --batch-size or --batch-tokens, not both")
        return self
