"""How much of a calibrated start's distance from the float model distillation removes.

docs/quality.md has the method and the current figures. Runs in --out are kept, and not made again.
"""

import argparse
import json
import math
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import work
from peft import PeftModel
from quality import STEPS, WINDOW, Bench, Row, as_floats, loss_of
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import nibbletune

WINDOWS, PROBLEMS = 12, 24


@torch.no_grad()
def hidden_states(model: Any, rows: list[Row]) -> torch.Tensor:
    """By transformers' own code, in float32."""
    outputs = (model.eval().base_model(torch.tensor([ids]), use_cache=False) for ids, _ in rows)
    return torch.cat([each.last_hidden_state[0, :-1] for each in outputs])


@dataclass
class Study:
    data: Path
    out: Path

    def trained(self, name: str, model: object, data: Path, **settings: Any) -> Path:
        if not (self.out / name / "nibbletune.json").exists():
            settings |= {"out": self.out / name, "samples": 0, "resume": True}
            result = nibbletune.train(nibbletune.TrainConfig(model=model, data=data, **settings))
            print(f"{name}: {result.tokens:,} tokens in {result.seconds:.0f} s", flush=True)
        return self.out / name

    def start(self, quant: str, init: str = "calibrated") -> Path:
        settings = {"quant": quant, "init": init, "max_steps": 0, "max_length": WINDOW}
        text = self.data / "wikitext-2/valid.txt"
        return self.trained(f"{quant}-{init}", work.SMALL, text, **settings)

    def distilled(self, quant: str, text: str, steps: int) -> Path:
        settings = {"teacher": work.SMALL, "max_steps": steps, "max_length": WINDOW, "seed": 1}
        file, rows = {"gsm8k": ("train.jsonl", 4), "wikitext-2": ("valid.txt", 2)}[text]
        settings |= {"batch_size": rows, "train_on_inputs": True}
        name, data = f"{quant}-{text}-{steps}", self.data / text / file
        return self.trained(name, self.start(quant), data, **settings)

    @cached_property
    def texts(self) -> dict[str, list[Row]]:
        texts = Bench(work.SMALL, self.data, self.out).texts()
        return {"WikiText-2": texts["WikiText-2"][:WINDOWS], "GSM8K": texts["GSM8K"][:PROBLEMS]}

    @cached_property
    def teacher(self) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        model = AutoModelForCausalLM.from_pretrained(work.SMALL, dtype=torch.float32)
        states = {name: hidden_states(model, rows) for name, rows in self.texts.items()}
        return model.lm_head.weight.detach(), states

    def measure(self, run: Path | None, quant: str) -> dict[str, tuple[float, float]]:
        """The KL divergence from the float model, and the perplexity, on each text."""
        kept = self.out / f"{run.name if run else 'float'}.json"
        if not kept.exists():
            (head, exact), model, found = self.teacher, run and as_floats(run, quant), {}
            for name, rows in self.texts.items():
                states = hidden_states(model, rows) if model else exact[name]
                targets = torch.tensor([token for ids, _ in rows for token in ids[1:]])
                divergence = loss = 0.0
                for part in torch.arange(len(targets)).split(96):
                    odds, true = ((h[part] @ head.T).log_softmax(1) for h in (states, exact[name]))
                    loss -= float(odds.gather(1, targets[part, None]).sum())
                    divergence += float(odds.neg_().add_(true).mul_(true.exp_()).sum())
                found[name] = (divergence / len(targets), math.exp(loss / len(targets)))
            kept.write_text(json.dumps(found))
        return json.loads(kept.read_text())

    def repair(self, quant: str, text: str, steps: int) -> None:
        runs = {"plain": self.start(quant, "default"), "calibrated": self.start(quant)}
        runs[f"distilled on {text}"] = self.distilled(quant, text, steps)
        exact, found = (
            self.measure(None, quant),
            {n: self.measure(r, quant) for n, r in runs.items()},
        )
        for name, figures in found.items():
            for key, (divergence, perplexity) in figures.items():
                plain, best = found["plain"][key][1], exact[key][1]
                print(
                    f"{quant}, {name}, on {key}: KL {divergence:.4f} "
                    f"({divergence / found['calibrated'][key][0]:.0%} of the start's), perplexity "
                    f"{perplexity:.2f} against {best:.2f} "
                    f"({(plain - perplexity) / (plain - best):.0%} of the gap is closed)",
                    flush=True,
                )

    def control(self, quant: str, text: str, steps: int) -> None:
        """Three models are fine-tuned from the same adapter. Each base has that adapter taken out,
        so that the run starts as the float, the plainly rounded or the repaired model."""
        repaired = self.distilled(quant, text, steps)
        tokenizer = AutoTokenizer.from_pretrained(work.SMALL)
        held_out = [
            (
                [*tokenizer.encode(row["prompt"] + row["completion"]), tokenizer.eos_token_id],
                len(tokenizer.encode(row["prompt"])),
            )
            for row in work.read_gsm8k(self.data / "gsm8k/test.jsonl", work.HELD_OUT_ROWS)
        ]
        rows = work.read_gsm8k(self.data / "gsm8k/train.jsonl", 2 * STEPS)
        data = work.write_rows(self.out / "train.jsonl", rows)
        models = {
            "float": lambda: AutoModelForCausalLM.from_pretrained(work.SMALL, dtype=torch.float32),
            "plain": lambda: as_floats(self.start(quant, "default"), quant),
            "repaired": lambda: as_floats(repaired, quant),
        }
        for name, model in models.items():
            start = self.out / f"control-{name}"
            _split_off(model(), repaired, start)
            end = self.trained(f"control-{name}-end", start, data, quant="none", batch_size=2)
            base = AutoModelForCausalLM.from_pretrained(start / "base", dtype=torch.float32)
            loss = loss_of(PeftModel.from_pretrained(base, end).merge_and_unload(), held_out)
            print(f"{name}, from the repaired run's adapter: held-out loss {loss:.4f}", flush=True)


@torch.no_grad()
def _split_off(model: Any, run: Path, folder: Path) -> None:
    """Saves `model` as the run's adapter on a float base that lacks it."""
    adapted = PeftModel.from_pretrained(model, run)
    for layer in adapted.modules():
        if hasattr(layer, "lora_A"):
            layer.base_layer.weight -= layer.get_delta_weight("default")
    adapted.unload().save_pretrained(folder / "base")
    AutoTokenizer.from_pretrained(work.SMALL).save_pretrained(folder / "base")
    shutil.copy(run / "adapter_model.safetensors", folder)
    config = json.loads((run / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str((folder / "base").resolve())
    (folder / "adapter_config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["repair", "control"])
    parser.add_argument("--data", type=Path, required=True, help="holds wikitext-2/ and gsm8k/")
    parser.add_argument("--out", type=Path, default=work.MODELS.with_name("distillation"))
    parser.add_argument("--quant", choices=["nf4", "nf3"], default="nf4")
    parser.add_argument("--text", choices=["gsm8k", "wikitext-2"], default="gsm8k")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    args.out.mkdir(parents=True, exist_ok=True)
    getattr(Study(args.data, args.out), args.case)(args.quant, args.text, args.steps)


if __name__ == "__main__":
    main()
