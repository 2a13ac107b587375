"""Reading the float weights of packed layers again, from the files that the model came from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from safetensors import safe_open

from nibbletune.errors import NibbletuneError
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.gguf_names import gguf_file, is_gguf
from nibbletune.hf.weight_files import weight_files
from nibbletune.quant.layers import PackedLayer, as_matrix, is_packing_of


@contextmanager
def original_matrices(
    base: BaseRecord, layers: Mapping[str, PackedLayer]
) -> Iterator[Callable[[str], torch.Tensor]]:
    """Yields a function from a layer's name to its matrix.

    transformers renames many checkpoints' keys as it loads them. So a weight is known by its
    values, and the names only say which to try first.
    """
    with ExitStack() as files:
        readers, shapes = dict[str, Callable[[], torch.Tensor]](), dict[str, tuple[int, ...]]()
        for path in weight_files(base) if layers else ():
            file = files.enter_context(safe_open(path, framework="pt", backend="pread"))
            for key in file.keys():  # noqa: SIM118  (not iterable)
                readers[key] = partial(file.get_tensor, key)
                shapes[key] = tuple(file.get_slice(key).get_shape())
        for key, floats in _floats_in_gguf(base) if layers else ():
            readers[key], shapes[key] = floats.clone, tuple(floats.shape)

        def original(name: str) -> torch.Tensor:
            layer, parts = layers[name], set(f"{name}.weight".split("."))
            alike = [key for key, shape in shapes.items() if shape == layer.weight_shape]
            alike.sort(key=lambda key: (key != f"{name}.weight", len(parts ^ set(key.split(".")))))
            for key in alike:
                weight = readers[key]()
                if is_packing_of(layer, weight):
                    return as_matrix(layer, weight).to(layer.codes.device)
            raise NibbletuneError(
                f"LoftQ and calibration need the original float weights of {name}, and "
                f"{base.source or 'this model has no source that'} does not hold them. "
                "Load the float model, and let LoftQ quantize it."
            )

        yield original


def _floats_in_gguf(base: BaseRecord) -> Iterator[tuple[str, torch.Tensor]]:
    if base.source and is_gguf(base.source):
        from nibbletune.formats.gguf import header, reading  # slow to import

        weights = reading.weights_of(header.read_header(gguf_file(base.source, base.revision)))
        yield from ((key, each) for key, each in weights.items() if isinstance(each, torch.Tensor))
