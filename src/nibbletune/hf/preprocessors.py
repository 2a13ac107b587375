"""transformers' image processors and feature extractors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from nibbletune.errors import NibbletuneError
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.downloads import if_downloaded
from nibbletune.hf.hub import why_not_served


def image_processor(base: BaseRecord) -> Any:
    """Pillow's even where torchvision is installed, so that the pixels are the same everywhere."""
    return _loaded(transformers.AutoImageProcessor, base, "images", backend="pil")


def feature_extractor(base: BaseRecord) -> Any:
    return _loaded(transformers.AutoFeatureExtractor, base, "sound")


def _loaded(auto: Any, base: BaseRecord, kind: str, **options: str) -> Any:
    offline = if_downloaded(str(base.source), base.revision, r"(.*processor_)?config\.json")
    try:
        with only_errors(transformers.logging):  # it would advise installing torchvision
            return auto.from_pretrained(
                base.source, revision=base.revision, trust_remote_code=False, **options, **offline
            )
    except Exception as error:  # a damaged file can raise any kind
        raise NibbletuneError(
            f"Cannot load the settings with which {base.source} prepares {kind} "
            f"(preprocessor_config.json): {why_not_served(error)}"
        ) from error


@contextmanager
def only_errors(logging: Any) -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


class NoTokenizer:
    """Stands in for one, where the model's inputs and outputs are no text."""

    chat_template = None

    def __init__(self) -> None:
        self.init_kwargs: dict[str, Any] = {}
        self.added_tokens_decoder: dict[int, Any] = {}

    def __len__(self) -> int:
        return 1

    def save_pretrained(self, folder: object) -> None:
        pass
