"""How fast a device trains, from a fraction of a second on one packed layer."""

import time

import torch

from nibbletune.kernels.dispatch import backend_for
from nibbletune.kernels.operands import Packed, Term

_WIDTH, _BLOCK_SIZE = 2048, 64  # as in a model of a billion weights
_TRIES, _ENOUGH_SECONDS = 5, 0.3


def tokens_per_second(device: torch.device, dtype: torch.dtype, tokens: int) -> float:
    """Through the layer and back, at the best of a few tries. It draws on no shared generator."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, _WIDTH, generator=generator, device="cpu").to(device, dtype)
    codes = torch.randint(256, (_WIDTH**2 // 2,), generator=generator, device="cpu")
    scales = torch.full((_WIDTH**2 // _BLOCK_SIZE,), 0.05, dtype=torch.float32, device=device)
    layout = ("nf4", torch.Size((_WIDTH, _WIDTH)), dtype, _BLOCK_SIZE)
    weight = Packed(*layout, codes.to(torch.uint8).to(device), scales)
    backend = backend_for(x)
    eight_bit = backend.gains_by_eight_bits(dtype)

    def seconds() -> float:
        start = time.perf_counter()
        result = backend.matmul([Term(x, weight, True, eight_bit)])
        backend.matmul([Term(result, weight, False, eight_bit)])[0, 0].item()  # waits for it
        return time.perf_counter() - start

    seconds()  # a GPU first compiles its kernels
    times = [seconds()]
    while len(times) < _TRIES and sum(times) < _ENOUGH_SECONDS:
        times.append(seconds())
    return tokens / min(times)
