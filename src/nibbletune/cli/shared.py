"""Options that several commands take, and printing a result."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from nibbletune import settings
from nibbletune.errors import without_control_codes
from nibbletune.figures import named_figures
from nibbletune.settings import DATA_HELP, MODEL_HELP

Model = Annotated[str, Argument(help=MODEL_HELP, metavar="MODEL")]
ModelOption = Annotated[str, Option(help=MODEL_HELP)]
Data = Annotated[list[Path], Option(help=DATA_HELP)]
Calibration = Annotated[
    list[Path] | None,
    Option(help="Text like the model's future inputs, given as train's --data is. Repeatable."),
]
Template = Annotated[
    str | None,
    Option(help=settings.TEMPLATE_HELP, show_default="the model's own"),
]
Out = Annotated[Path, Option(help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a result in --out.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option(help=settings.DEVICE_HELP)]
Dtype = Annotated[str, Option(help=settings.DTYPE_HELP)]
Quant = Annotated[
    str | None,
    Option(help="How to quantize: nf4, fp4, int8, nf3, nf2 or none.", show_default="as stored"),
]
BlockSize = Annotated[int, Option(help="Weights that share one scale: a power of two, 32 to 4096.")]
DoubleQuant = Annotated[bool, Option(help="Quantize the scales too.")]
MaxLength = Annotated[
    int | None,
    Option(min=2, help="The most tokens in an example.", show_default="1024, or the model's limit"),
]
Column = Annotated[str | None, Option(help=settings.COLUMN_HELP)]
PairColumn = Annotated[str | None, Option(help=settings.PAIR_HELP)]
MediaColumn = Annotated[str | None, Option(help=settings.MEDIA_HELP)]
ImageSize = Annotated[
    int | None, Option(help=settings.IMAGE_SIZE_HELP, show_default="as in training, or the model's")
]
Language = Annotated[
    str | None, Option(help=settings.LANGUAGE_HELP, show_default="as in training, or a guess")
]
MediaPrompt = Annotated[
    str | None, Option(help=settings.PROMPT_HELP, show_default="as in training")
]
Images = Annotated[list[Path] | None, Option(help="A picture to ask about. Repeatable.")]
Steps = Annotated[
    int | None, Option(help="For text-to-image: more take longer.", show_default="the model's own")
]
Guidance = Annotated[
    float | None,
    Option(
        help="For text-to-image: how hard to follow the prompt.", show_default="the model's own"
    ),
]
Task = Annotated[str | None, Option(help=settings.TASK_HELP, show_default="as for train")]
Objective = Annotated[str | None, Option(help=settings.OBJECTIVE_HELP, show_default="as for train")]
Encoding = Annotated[
    str | None, Option(help="The encoding of text files, as cp1252.", show_default="utf-8")
]
System = Annotated[
    str | None,
    Option(help='The system message; "" for none.', show_default="the one it was trained with"),
]
Tools = Annotated[Path | None, Option(help="A JSON file that lists the tools it may call.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer.")]
Temperature = Annotated[float, Option(min=0, help="0 takes the likeliest token.")]
Seed = Annotated[int | None, Option(help="For repeatable sampling.")]
_STORED = "the model's own"
_Share = partial(Option, min=0, max=1, show_default=_STORED)
TopP = Annotated[float | None, _Share(help="Sample from the likeliest tokens that add up to this.")]
TopK = Annotated[
    int | None,
    Option(min=0, help="Sample from this many tokens; 0 is all.", show_default=f"{_STORED}, or 50"),
]
MinP = Annotated[
    float | None, _Share(help="Skip tokens with under this share of the top probability.")
]
RepetitionPenalty = Annotated[
    float | None, Option(min=0.01, max=100, help="Above 1, a token that was used is less likely.")
]
Stop = Annotated[list[str] | None, Option(help="End the answer before this text. Repeatable.")]
JsonSchema = Annotated[
    Path | None, Option(help="A file with the JSON schema that the answer must follow.")
]
Matmul = Annotated[
    Literal["auto", "int8", "float"],
    Option(case_sensitive=False, help="Whether a CPU computes in faster 8-bit integers."),
]


def printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return without_control_codes(text).encode(encoding, "backslashreplace").decode(encoding)


def show(piece: str) -> None:
    print(printable(piece), end="", flush=True)


def figures(metrics: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in named_figures(metrics).items())


def report(result: Any, summary: str, *, as_json: bool) -> None:
    print(json.dumps(asdict(result)) if as_json else printable(summary))
