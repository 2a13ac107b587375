"""Adapter settings, under peft's names."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from nibbletune.errors import NibbletuneError

ALL_LINEAR = "all-linear"


class TaskType(StrEnum):
    CAUSAL_LM = "CAUSAL_LM"
    SEQ_2_SEQ_LM = "SEQ_2_SEQ_LM"
    FEATURE_EXTRACTION = "FEATURE_EXTRACTION"
    SEQ_CLS = "SEQ_CLS"
    TOKEN_CLS = "TOKEN_CLS"
    QUESTION_ANS = "QUESTION_ANS"


_TASKS_THAT_TRAIN_A_HEAD = (TaskType.SEQ_CLS, TaskType.TOKEN_CLS, TaskType.QUESTION_ANS)


@dataclass(kw_only=True)
class LoraConfig:
    """LoRA settings. docs/python.md describes each one."""

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    target_modules: str | Collection[str] | None = None
    exclude_modules: str | Collection[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    task_type: TaskType | str | None = None
    inference_mode: bool = False
    base_model_name_or_path: str | None = None
    revision: str | None = None
    fan_in_fan_out: bool = False  # as in peft, each layer's own type overrules it
    # Scripts often spell these out. Only the defaults are implemented.
    bias: str = "none"
    modules_to_save: list[str] | None = None
    use_dora: bool = False

    def __post_init__(self) -> None:
        self.rank_pattern, self.alpha_pattern = self.rank_pattern or {}, self.alpha_pattern or {}
        for rank in (self.r, *self.rank_pattern.values()):
            if not isinstance(rank, int) or rank < 1:
                raise NibbletuneError(f"A LoRA rank must be a positive integer, not {rank!r}.")
        if not 0 <= self.lora_dropout < 1:
            raise NibbletuneError(f"lora_dropout must be in [0, 1), not {self.lora_dropout}.")
        if self.task_type is not None and self.task_type not in list(TaskType):
            raise NibbletuneError(f"task_type must be one of: {', '.join(TaskType)}.")
        self._check_targeting()
        unimplemented: dict[str, Any] = {
            "bias": self.bias != "none",
            "modules_to_save": self.modules_to_save,
            "use_dora": self.use_dora,
            "init_lora_weights": self.init_lora_weights not in (True, False, "gaussian"),
            "task_type": self.task_type in _TASKS_THAT_TRAIN_A_HEAD,
        }
        if used := [f"{name}={getattr(self, name)}" for name, on in unimplemented.items() if on]:
            raise NibbletuneError(f"nibbletune does not implement {', '.join(used)}.")

    def _check_targeting(self) -> None:
        by_layer = self.layers_to_transform is not None
        if isinstance(self.target_modules, str) and (by_layer or self.layers_pattern):
            raise NibbletuneError("layers_to_transform needs target_modules to be a list.")
        if self.layers_pattern and not by_layer:
            raise NibbletuneError("layers_pattern needs layers_to_transform.")
        choices = (
            self.target_modules,
            self.exclude_modules,
            *self.rank_pattern,
            *self.alpha_pattern,
        )
        for pattern in (choice for choice in choices if isinstance(choice, str)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise NibbletuneError(f"'{pattern}' is not a regex: {error}.") from None
