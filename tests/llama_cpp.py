"""The real llama.cpp as an oracle, and tiny models of each family that it can run."""

import json
import shutil
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import families
import processes
import pytest
import tiny
import torch
import transformers
from filelock import FileLock
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from nibbletune.formats.gguf import vocabulary

PREFIX = Path(__file__).parents[1] / "build/llama.cpp"
TEXT = "We'll PAY 1234567 dollars,  café naïve 日本語\n\n\tdef f(x):/\n  return xY + 10.5!"

# What the published models have and the tiny ones lack, since llama.cpp takes it for granted.
_GEMMA = {"query_pre_attn_scalar": 16}
_QWEN3_5 = {"head_dim": 32, "linear_value_head_dim": 32, "linear_key_head_dim": 32}
_QWEN3_5 |= families._mrope(2, 1, 1, partial_rotary_factor=0.25)
_LONG = {"long_factor": [1.0, 2, 3, 4, 5, 6], "short_factor": [1.0, 1.5, 2, 2.5, 3, 3.5]}
_LONG |= {"rope_type": "longrope", "partial_rotary_factor": 0.75, "rope_theta": 1e4}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "Llama 3": {},
    "Qwen3.5": _QWEN3_5,
    "Gemma 4": {"hidden_size_per_layer_input": 32},
    "gpt-oss": {"rope_parameters": _YARN | {"rope_theta": 500.0}},
    "Mistral 7B and Nemo": {"sliding_window": 256},
    "Mixtral": {},
    "Qwen2.5": {},
    "Qwen3": {},
    "Qwen3 MoE": {"norm_topk_prob": True},
    "Qwen3.5 MoE": _QWEN3_5,
    "Gemma 2": _GEMMA,
    "Gemma 3 270M and 1B": _GEMMA,
    "Gemma 3": _GEMMA,
    "Gemma 4 MoE": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "Phi-3 and Phi-4": {"rope_parameters": _LONG, "original_max_position_embeddings": 256}
    | {"max_position_embeddings": 1024},
    "SmolLM3": {"num_hidden_layers": 4},
    "Granite 3": {"attention_multiplier": 0.2, "residual_multiplier": 0.5}
    | {"embedding_multiplier": 3.0},
}


def program(name):
    if not (shutil.which(name) or (PREFIX / "bin" / name).exists()):
        if not shutil.which("micromamba"):
            pytest.skip("needs llama.cpp, or micromamba and conda-forge to install it")
        with FileLock(f"{PREFIX}.lock"):
            create = ["micromamba", "create", "-qy", "-p", PREFIX, "-c", "conda-forge"]
            if not (PREFIX / "bin" / name).exists():
                subprocess.run([*create, "llama.cpp=*=cpu*"], check=True, capture_output=True)
    return Path(shutil.which(name) or PREFIX / "bin" / name)


def quantized(source, target, mix, *flags):
    command = [program("llama-quantize"), *flags, source, target, mix, "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return target


def save_family(name, folder, **changes):
    family, changes = families.FAMILIES[name], FAMILIES[name] | changes
    if family.has_towers:
        changes = {"text_config": family.settings["text_config"] | changes}
    return replace(family, settings=family.settings | changes).save(folder)


def gap(ask, model, tokens):
    """The largest difference between the log-odds of llama.cpp's likeliest tokens and ours."""
    only = {"grammar": "root ::= [a-z]", "cache_prompt": False}
    answer = ask("completion", prompt=tokens, n_predict=1, n_probs=20, **only)
    listed = answer["completion_probabilities"][0]["top_logprobs"]
    with torch.no_grad():
        ours = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0)
    return max(abs(top["logprob"] - float(ours[top["id"]])) for top in listed)


@contextmanager
def served(file, *more):
    port = processes.free_port()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **body):
        with direct.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    flags = ["-m", file, "--port", str(port), "-t", "1", "-c", "256", "--jinja", *more]
    command, log = [program("llama-server"), *flags], Path(tempfile.mkstemp()[1])
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None, log.read_text(errors="replace")
                with suppress(OSError):
                    ask("tokenize", content="a")
                    break
                time.sleep(0.05)
            yield ask
        except OSError as error:
            error.add_note(log.read_text(errors="replace")[-3000:])
            raise
        finally:
            server.kill()
            log.unlink()


def trained_tokenizer(kind):
    """With the structure of a real one of this kind, and merges learnt from TEXT."""
    special = tiny.SPECIAL_TOKENS
    if kind == "sentencepiece":
        core, alphabet = Tokenizer(models.BPE(byte_fallback=True)), []
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        special = [*special, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    else:
        core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        cuts = vocabulary.CUTS[kind]
        steps = {"digits": [pre_tokenizers.Digits(individual_digits=True)], "words": []}
        first = steps.get(cuts[0], [pre_tokenizers.Split(Regex(cuts[0]), "isolated")])
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="words" in cuts)
        core.pre_tokenizer = pre_tokenizers.Sequence([*first, last])
        core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=special, initial_alphabet=alphabet)
    core.train_from_iterator([TEXT.replace("本", "").replace("\n", "\n" * bool(alphabet))], trainer)
    stored = json.loads(core.to_str())
    stored["added_tokens"] = stored["added_tokens"][: len(tiny.SPECIAL_TOKENS)]
    if kind == "sentencepiece":
        stored["pre_tokenizer"]["split"] = False
    core = Tokenizer.from_str(json.dumps(stored))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=tiny.CHAT_TEMPLATE
    )
