"""Options that several commands take, and printing a result."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_MODEL_HELP = "A Hub name, a model folder, a bitsandbytes checkpoint or a run."

Model = Annotated[str, Argument(help=_MODEL_HELP, metavar="MODEL")]
ModelOption = Annotated[str, Option(help=_MODEL_HELP)]
Data = Annotated[
    Path, Option(help="JSONL of messages, prompt/completion, text or text/label; or .txt.")
]
Out = Annotated[Path, Option(help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a result in --out.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option(help="auto, or a torch device.")]
Dtype = Annotated[str, Option(help="To compute in: auto, float32, bfloat16 or float16.")]
Quant = Annotated[
    str | None, Option(help="nf4, fp4, int8, nf3, nf2 or none.", show_default="as stored")
]
BlockSize = Annotated[int, Option(help="Weights per scale: a power of two, 32 to 4096.")]
DoubleQuant = Annotated[bool, Option(help="Quantize the scales too.")]
MaxLength = Annotated[
    int | None,
    Option(min=2, help="Tokens per example.", show_default="1024, or the model's limit"),
]
Column = Annotated[str | None, Option(help="The column's name, if it is another.")]


def report(result: Any, summary: str, *, as_json: bool) -> None:
    text, encoding = json.dumps(asdict(result)) if as_json else summary, sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding))
