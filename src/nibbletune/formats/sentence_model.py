"""The files with which sentence-transformers makes one vector of a model's outputs."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from nibbletune.errors import NibbletuneError
from nibbletune.formats import file_names

Fetch = Callable[[str], str | None]  # a model's file by its name, if it has one

MODULES_FILE = file_names.SENTENCE_MODULES
_TEXT_FILE, _MODEL_FILE = file_names.SENTENCE_TEXT, file_names.SENTENCE_MODEL
_WEIGHTS_FILE = "model.safetensors"
# Older models have a switch for each mode, and join their vectors in this order.
_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass
class SentenceModel:
    pooling: list[str]
    layers: nn.Sequential = field(default_factory=nn.Sequential)  # after pooling, and frozen
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""  # before every text
    files: dict[str, str] = field(default_factory=dict)  # that it was read from, by name

    @classmethod
    def read(cls, fetch: Fetch, name: str) -> "SentenceModel":
        model = cls([])
        try:
            model._read(fetch, name)
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            if isinstance(error, NibbletuneError):
                raise
            raise NibbletuneError(
                f"The sentence-transformers files of {name} are damaged: {error!r}"
            ) from None
        return model

    def _read(self, fetch: Fetch, name: str) -> None:
        def stored(file: str) -> str | None:
            if found := fetch(file):
                self.files[file] = found
            return found

        def settings(file: str) -> Any:
            return json.loads(Path(found).read_bytes()) if (found := stored(file)) else {}

        def refusal(what: str) -> NibbletuneError:
            return NibbletuneError(f"{name} {what}, which nibbletune does not implement.")

        text, whole = settings(_TEXT_FILE), settings(_MODEL_FILE)
        self.max_length, self.lower_case = text.get("max_seq_length"), text.get("do_lower_case")
        self.prompt = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""
        if "message" in (text.get("modality_config") or ()):
            raise refusal("lays its texts out with a chat template")
        for module in settings(MODULES_FILE)[1:]:
            kind, folder = module["type"].rpartition(".")[2], PurePosixPath(module["path"])
            if len(folder.parts) != 1 or folder.name in ("", ".."):
                raise refusal(f"keeps a module in '{folder}'")
            own = settings(f"{folder}/config.json")
            if kind == "Pooling" and not self.pooling:
                switched = [m for m, key in _SWITCHES.items() if own.get(f"pooling_mode_{key}")]
                modes = own.get("pooling_mode") or switched or "mean"
                self.pooling = [modes] if isinstance(modes, str) else modes
                if self.prompt and not own.get("include_prompt", True):
                    raise refusal("leaves its prompt out of the pooling")
            elif kind == "Normalize":
                self.layers.append(_Normalize())
            elif kind == "Dense" and (file := stored(f"{folder}/{_WEIGHTS_FILE}")):
                self.layers.append(_Dense(own, load_file(file, backend="pread")))
            else:
                raise refusal(f"has a {kind} module" + " in a pickle" * (kind == "Dense"))
        if not self.pooling or set(self.pooling) - _SWITCHES.keys():
            raise refusal(f"pools by {self.pooling or 'no module'}")
        self.layers.requires_grad_(False)

    def vectors(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Of rows that are padded on the right."""
        hidden, weights = hidden.float(), mask[:, :, None].float()
        pooled = torch.cat([_pooled(mode, hidden, weights) for mode in self.pooling], 1)
        return self.layers.to(hidden.device)(pooled)

    def write(self, folder: Path, width: int) -> None:
        """`width` is that of the model's outputs."""
        for name, file in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)
        if self.files:
            return
        modules = {"Transformer": "", "Pooling": "1_Pooling"}
        switches = {f"pooling_mode_{key}": mode in self.pooling for mode, key in _SWITCHES.items()}
        texts = {
            MODULES_FILE: [
                {
                    "idx": at,
                    "name": str(at),
                    "path": path,
                    "type": f"sentence_transformers.models.{kind}",
                }
                for at, (kind, path) in enumerate(modules.items())
            ],
            _TEXT_FILE: {"max_seq_length": self.max_length, "do_lower_case": False},
            "1_Pooling/config.json": {"word_embedding_dimension": width} | switches,
        }
        (folder / "1_Pooling").mkdir()
        for name, content in texts.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _pooled(mode: str, hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    counts = weights.sum(1)
    if mode == "cls":
        return hidden[:, 0]
    if mode == "lasttoken":
        return hidden.gather(1, (counts.long() - 1)[:, None].expand(-1, 1, hidden.shape[2]))[:, 0]
    if mode == "max":
        return hidden.masked_fill(weights == 0, -torch.inf).max(1).values
    if mode == "weightedmean":  # by position
        weights = weights * weights.cumsum(1)
    total = weights.sum(1)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return functional.normalize(vectors, dim=1)


class _Dense(nn.Module):
    def __init__(self, settings: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        # Only torch's own: a class that a file names is never imported.
        self.activation = getattr(nn, settings.get("activation_function", "Tanh").split(".")[-1])()
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if len({*sizes}) == 1 else nn.Linear(*sizes, bias=False)
        self.load_state_dict(weights)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        result = self.activation(self.linear(vectors))
        return result + self.residual(vectors) if self.residual else result
