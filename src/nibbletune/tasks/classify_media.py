"""`classify`, for a model that takes an image or a sound."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

import torch
from torch import nn

from nibbletune import devices
from nibbletune.adapters.config import AdapterConfig
from nibbletune.adapters.targeting import is_all_linear
from nibbletune.data import task_columns
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example
from nibbletune.data.media import Kind, Media
from nibbletune.data.media.shelf import key_for
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, RowEncoder
from nibbletune.data.texts import answer_of
from nibbletune.errors import log, muted
from nibbletune.formats.prompting import Prompting
from nibbletune.hf import preprocessors
from nibbletune.hf.activations import Activations, activations
from nibbletune.hf.loading import Quant
from nibbletune.hf.media_models import classified_kind
from nibbletune.hf.media_tuning import tuned_for_media
from nibbletune.hf.quant_config import QuantConfig
from nibbletune.models.plan import skeleton_of
from nibbletune.models.sources import Source
from nibbletune.progress import say
from nibbletune.tasks.classify import Classify, LabelReader
from nibbletune.tasks.findings import Shown
from nibbletune.tasks.heads import HeadRunner
from nibbletune.tasks.media import MediaEncoder, MediaRunner, media_in, media_of, on_device
from nibbletune.tasks.task import Fit

MOST_SECONDS = 60
_HEAD = "classifier"
_PIXELS_OF_A_POSITION, _SECONDS_OF_A_POSITION = 16 * 16, 0.02
_SHORTEST_SECONDS = 0.1  # a shorter sound is padded, since a model's first layers need some width


@dataclass
class _ClassifyMedia(Classify):
    kind: ClassVar[Kind]
    has_words, has_media = False, True

    def __post_init__(self) -> None:
        self._processor: Any = None

    @classmethod
    def takes(cls, config: Any) -> bool:
        return classified_kind(config) == cls.kind

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        rows = data.sample(cls.columns(data.columns), 1)
        return Fit.LIKELY if rows and (rows[0].answered or cls.stored_in(source)) else Fit.NO

    @classmethod
    def for_training(cls, source: Source, data: DataSets) -> Self:
        """Most published models have ImageNet's labels, which give way to those of the data."""
        if not cls.stored_in(source):
            return cls.with_new_head(data)
        stored = cls.as_stored(source)
        known = (stored.classes.find(label) is not None for label in cls.labels_in(data)[0])
        if source.adapter or all(known):
            return stored
        say(f"The data's labels replace the model's own {len(stored.classes):,}.")
        return cls.with_new_head(data)

    @classmethod
    def labels_in(cls, data: DataSets) -> tuple[Counter[str], bool]:
        with muted():  # the notes come when the examples are read
            return super().labels_in(data)

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.classify_media(given, cls.kind)

    def tokenizer(self, source: Source) -> Any:
        images = self.kind == "image"
        load = preprocessors.image_processor if images else preprocessors.feature_extractor
        self._processor = load(source.original)
        return preprocessors.NoTokenizer()

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        return _Encoder(tokenizer, max_length, prompting, self)

    def measured(self, media: Media) -> tuple[Sequence[int], int]:
        """Checks the file, and gives the shape of its input and the number of its positions."""
        raise NotImplementedError

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def usual_quant(self, source: Source) -> str:
        """In NF4, ResNet-50's features have a cosine of 0.1 with its own, and in int8 of 0.99."""
        skeleton = skeleton_of(self.applied_to(source))
        return "int8" if skeleton and _only_convolutions(skeleton) else "nf4"

    def planned(self, skeleton: Any, quant: Quant, adapter: AdapterConfig) -> Quant:
        adapter.task_type = None  # peft's wrapper for it would pass the model tokens
        adapter.modules_to_save = [*(adapter.modules_to_save or ()), _HEAD]
        if not (convolutions := _only_convolutions(skeleton)):
            return quant
        # The first is tiny, and all that follows depends on it. It stays as it is.
        adapter.exclude_modules = convolutions[:1]
        if is_all_linear(adapter.target_modules):
            say("The model has no linear layers, so its convolutions get the adapters.")
            adapter.target_modules = convolutions[1:]
        if not isinstance(quant, QuantConfig):
            return quant
        if quant.type != "int8":
            log.warning(f"Such a model loses much in {quant.type}. Leave --quant out, for int8.")
        spared = [convolutions[0], _HEAD]
        return replace(quant, layer_types=("linear", "conv2d"), skip_modules=spared)

    def activations(self, skeleton: Any, example: Example) -> Activations:
        inputs = on_device(skeleton.to("meta"), self.inputs([example]))
        return activations(skeleton, lambda: skeleton(**inputs))

    @contextmanager
    def runner(self, model: Any) -> Iterator["_Runner"]:
        with tuned_for_media(model):
            yield _Runner(model, devices.tokens_per_pass(model.dtype, model.device), self)

    def logits(self, model: Any, example: Example) -> torch.Tensor:
        return _Runner(model, 0, self).logits([example])

    def shown_input(self, example: Example, tokenizer: Any) -> Shown:
        return Shown.of(media_of(example), self.kind)


class ClassifyImages(_ClassifyMedia):
    kind, noun, pipeline_tag = "image", "an image classifier", "image-classification"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._shape_for = lru_cache(1024)(self._shape_of_blank)

    def measured(self, media: Media) -> tuple[Sequence[int], int]:
        from nibbletune.data.media.pictures import read_picture

        height, width = self._shape_for(read_picture(media).size)
        return (height, width), max(height * width // _PIXELS_OF_A_POSITION, 1)

    def _shape_of_blank(self, size: tuple[int, int]) -> Sequence[int]:
        from PIL import Image

        return tuple(self._pixels([Image.new("RGB", size)]).shape[-2:])

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        from nibbletune.data.media.pictures import read_picture

        each = [self._pixels([read_picture(media_of(example))]) for example in examples]
        return {"pixel_values": torch.cat(each)}

    def _pixels(self, pictures: list[Any]) -> torch.Tensor:
        return self._processor(pictures, return_tensors="pt")["pixel_values"]


class ClassifySounds(_ClassifyMedia):
    kind, noun, pipeline_tag = "sound", "a sound classifier", "audio-classification"

    def measured(self, media: Media) -> tuple[Sequence[int], int]:
        extractor = self._processor
        samples = getattr(extractor, "n_samples", len(self._samples(media)))
        return (samples,), max(int(samples / extractor.sampling_rate / _SECONDS_OF_A_POSITION), 1)

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        """They have one length. Padding would change what wav2vec2's first norm gives."""
        extractor, sounds = self._processor, [self._samples(media_of(e)) for e in examples]
        inputs = extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return {name: inputs[name] for name in inputs if name != "attention_mask"}

    def _samples(self, media: Media) -> Any:
        from nibbletune.data.media.sounds import read_sound

        rate = self._processor.sampling_rate
        seconds = getattr(self._processor, "chunk_length", MOST_SECONDS)  # Whisper's window
        samples = torch.from_numpy(read_sound(media, rate, seconds, "Cut it into pieces."))
        missing = max(int(_SHORTEST_SECONDS * rate) - len(samples), 0)
        return nn.functional.pad(samples, (0, missing)).numpy()


def _only_convolutions(skeleton: Any) -> list[str]:
    """Those that can be adapted. None if the model has linear layers beside its head."""
    layers = {name: m for name, m in skeleton.named_modules() if not name.startswith(_HEAD)}
    if any(type(layer) is nn.Linear for layer in layers.values()):
        return []
    return [name for name, m in layers.items() if type(m) is nn.Conv2d and m.groups == 1]


@dataclass(frozen=True)
class _Runner(MediaRunner, HeadRunner):
    task: _ClassifyMedia

    def logits(self, examples: Sequence[Example]) -> torch.Tensor:
        return self.model(**self.on_device(self.task.inputs(examples))).logits.float()


class _Encoder(MediaEncoder):
    def __init__(
        self, tokenizer: Any, max_length: int, prompting: Prompting, task: _ClassifyMedia
    ) -> None:
        super().__init__(tokenizer, max_length, prompting)
        self._task, self._labels = task, LabelReader(task)

    def draft(self, record: Record) -> list[Draft]:
        assert isinstance(record, Fields)
        media, answer = media_in(record, self._task.kind), {}
        if record.answered:
            labelled = self._labels.answered(Draft(""), *answer_of(record))
            answer = dict(labelled.extras or {"label": labelled.label})
        shape, positions = self._task.measured(media)
        extras = {"media": key_for(media), "shape": shape, "positions": positions}
        return [Draft("", extras=extras | answer)]

    def describe(self, rest: Iterable[Record]) -> list[str]:
        return self._labels.describe(rest)


TASKS = (ClassifyImages, ClassifySounds)
