"""Steps of a dense, Llama-like model on a CPU: each is one native call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nibbletune import kernels
from nibbletune.adapters.layer import AdaptedLayer
from nibbletune.decoding.stepper import Reading
from nibbletune.errors import log
from nibbletune.hf import dense_decoder, probes
from nibbletune.hf.swaps import Fusions
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.cpu_decoder import NativeDecoder, Pages
from nibbletune.quant.layers import is_sharded

# In a narrower model, the products are too small a part of a token for integers to gain by.
_NARROWEST = {"auto": 256, "int8": 0, "float": None}


class NativeStepper:
    tokens_per_pass, takes_embeddings = 256, True

    def __init__(
        self, model: Any, decoder: NativeDecoder, has_head: bool, transform: kernels.LogitTransform
    ) -> None:
        self._embedding, self._dtype = model.get_input_embeddings(), model.dtype
        self._head = None if has_head else model.get_output_embeddings()
        self._decoder, self._transform = decoder, transform
        self.bytes_per_token, self.in_integers = decoder.bytes_per_token, decoder.in_integers
        # The native call keeps the tensors that it was made with. Python's modules do not.
        adapters = getattr(model, "_adapters", {}).values()
        self.follows_the_adapter = (
            not has_head
            or isinstance(self._embedding, AdaptedLayer)
            or any(adapter.set_aside for adapter in adapters)
        )

    @classmethod
    def probed(cls, model: Any, fusions: Fusions, matmul: str) -> "NativeStepper | None":
        """None unless the model is seen to be such a one, and the call gives its logits."""
        backend = kernels.backend_for(torch.empty(0, device=model.device))
        config = model.config.get_text_config()
        if not isinstance(backend, CpuKernels) or model.config.is_encoder_decoder:
            return None
        if is_sharded(model):
            return None
        if getattr(config, "attention_chunk_size", None):  # a few tokens would not show it
            return None
        tokens = probes.probe_tokens(model)[: probes.FEW_TOKENS]
        try:
            with fusions.applied():
                found = dense_decoder.describe(model, backend, tokens)
                transform = found and dense_decoder.logit_transform(model)
        except Exception as error:  # any model may trip over being watched
            log.debug(f"The model could not be watched: {error!r}")
            return None
        if not (found and transform):
            return None
        decoder, expected = found

        def stepper(narrowest: int | None) -> NativeStepper:
            native = NativeDecoder(backend.library, decoder, model.dtype, narrowest)
            return cls(model, native, bool(decoder.head), transform)

        in_float = stepper(None)
        (logits,) = torch.from_numpy(in_float.read([Reading(Pages(), tokens.tolist(), True)]))
        if logits.shape != expected.shape or not probes.close(logits, expected, model.dtype):
            return None
        return in_float if matmul == "float" else stepper(_NARROWEST[matmul])

    def held(self, lengths: Sequence[int]) -> int:
        return sum(lengths)

    def new_cache(self, donor: Any = None, length: int = 0) -> Pages:
        return Pages(donor, length)

    def read(self, readings: Sequence[Reading]) -> np.ndarray:
        read = [(token, each.embeddings) for each in readings for token in each.tokens]
        rows = self._embedding(torch.tensor([[max(token, 0) for token, _ in read]]))[0]
        if places := [place for place, (token, _) in enumerate(read) if token < 0]:
            rows[places] = torch.stack([own[token] for token, own in read if token < 0])
        runs = [(each.cache, len(each.tokens), each.wants_logits) for each in readings]
        results = self._decoder(rows, runs)
        if self._head:
            results = self._head(results.to(self._dtype)[None])[0].float()
        return self._transform(results).numpy()

    def follow_weights(self) -> None:
        self._decoder = self._decoder.renewed()

    def forget(self) -> None:
        """It holds nothing of any sequence."""
