"""Reads and writes real vocabularies, and compares their tokens with the published tokenizers'.

    python scripts/check_gguf_vocabularies.py LLAMA_CPP_SOURCE/models LLAMA_CPP_PROGRAMS

llama.cpp's source has each vocabulary as a GGUF file, with texts and the tokens that the model's
own tokenizer gave for them. Each is read here, written again, and cut by llama-tokenize.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gguf

from nibbletune.formats.gguf import vocabulary
from nibbletune.formats.gguf.header import read_header
from nibbletune.formats.gguf.tokenizer import tokenizer_of

MODEL_TYPES = {
    "llama-spm": "llama",
    "phi-3": "phi3",
    "gemma-4": "gemma4_text",
    "llama-bpe": "llama",
    "qwen2": "qwen2",
    "qwen35": "qwen3_5_text",
    "gpt-2": "gpt2",
}


def cases_of(file: Path) -> list[tuple[str, list[int]]]:
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{file}.out").read_text().splitlines()
    return [(text, [*map(int, line.split())]) for text, line in zip(texts, lines, strict=False)]


def write(tokenizer: object, model_type: str, size: int, file: Path) -> None:
    writer = gguf.GGUFWriter(file, "llama")
    config = SimpleNamespace(vocab_size=size, model_type=model_type)
    vocabulary.add(writer, vocabulary.Words(tokenizer, []), config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def cut_by(program: Path, file: Path, text: str) -> list[int]:
    flags = ["--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin"]
    done = subprocess.run(
        [program, "-m", file, *flags], input=text.encode(), capture_output=True, check=True
    )
    return list(json.loads(done.stdout))


def main(models: Path, programs: Path) -> int:
    wrong = 0
    for name, model_type in MODEL_TYPES.items():
        file = models / f"ggml-vocab-{name}.gguf"
        tokenizer, cases = tokenizer_of(read_header(file)), cases_of(file)
        with tempfile.TemporaryDirectory() as folder:
            write(tokenizer, model_type, len(tokenizer), ours := Path(folder, "ours.gguf"))
            read = [t for t, ids in cases if tokenizer.encode(t, add_special_tokens=False) != ids]
            written = [t for t, ids in cases if cut_by(programs / "llama-tokenize", ours, t) != ids]
        print(f"{name}: of {len(cases)} texts, wrong as read {read}, and as written {written}")
        wrong += len(read) + len(written)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
