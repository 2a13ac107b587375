"""What a run will load, settled before any weight is read."""

from dataclasses import dataclass
from typing import Any

from nibbletune.adapters.config import AdapterConfig
from nibbletune.errors import NibbletuneError, log
from nibbletune.hf.classes import without_weights
from nibbletune.hf.loading import Quant, take_pad_without_row
from nibbletune.models.sources import Source


@dataclass(frozen=True)
class ModelPlan:
    source: Source
    quant: Quant
    adapter: AdapterConfig | None  # None when the source is a run, whose own is trained further
    skeleton: Any = None  # the model without weights, if it can be built so
    trainable: int = 0  # parameters, as counted on the skeleton


def skeleton_of(source: Source) -> Any:
    """The model without weights, or None."""
    config = source.config()
    take_pad_without_row(config)
    try:
        return without_weights(config, source.head, source.architecture)
    except (NibbletuneError, MemoryError):
        raise
    except Exception as error:  # some models cannot be built without weights
        log.debug(f"The model could not be tried before loading: {error}")
        return None
