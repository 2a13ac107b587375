"""The time of `merge_and_unload` in each dtype, beside peft's: rank 256 on OPT-125M's shape."""

import copy
import time
from statistics import median

import peft
import torch
from transformers import OPTConfig, OPTForCausalLM

import nibbletune

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
REPEATS = 5


def main() -> None:
    base = OPTForCausalLM(OPTConfig())
    seconds = {(library, dtype): [] for library in (nibbletune, peft) for dtype in DTYPES}
    for _ in range(REPEATS):
        for (library, dtype), times in seconds.items():
            config = library.LoraConfig(r=256, init_lora_weights=False)
            model = library.get_peft_model(copy.deepcopy(base), config).to(dtype)
            start = time.perf_counter()
            model.merge_and_unload()
            times.append(time.perf_counter() - start)
    for library in (nibbletune, peft):
        medians = {dtype: median(seconds[library, dtype]) for dtype in DTYPES}
        listed = ", ".join(f"{dtype} {value:.2f} s" for dtype, value in medians.items())
        spread = max(medians.values()) / min(medians.values())
        print(f"{library.__name__}: {listed}; slowest / fastest = {spread:.2f}")


if __name__ == "__main__":
    main()
