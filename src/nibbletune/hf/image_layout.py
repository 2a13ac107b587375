"""How a vision-language model's processor lays an image out: as text, and as the tower's inputs."""

import json
import math
import threading
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from nibbletune.errors import NibbletuneError
from nibbletune.formats.run import BaseRecord
from nibbletune.hf import preprocessors
from nibbletune.hf.weight_files import stored_file

_SETTINGS, _IMAGE_SETTINGS = "processor_config.json", "preprocessor_config.json"
_TYPES = ("token_type_ids", "mm_token_type_ids")
_GEMMA_BUDGETS = (70, 140, 280, 560, 1120)  # of tokens for an image. It takes no others.
_MANY_TOKENS = 512


class LaidOut(NamedTuple):
    text: str  # that takes the place of the placeholder
    tokens: int  # of that text
    inputs: dict[str, Any]


class ImageLayout:
    """Any thread may use it."""

    def __init__(self, base: BaseRecord, config: Any, tokenizer: Any) -> None:
        self._images, self._lock = preprocessors.image_processor(base), threading.Lock()
        self.image_token: int = config.image_token_id
        self.type_names: list[str] = []  # of the model's inputs that mark the image tokens
        try:
            self._processor = _processor(base, config, self._images, deepcopy(tokenizer))
            self.placeholder: str = self._processor.image_token
            self._learn_types(tokenizer)
        except (NibbletuneError, MemoryError):
            raise
        except Exception as error:  # a processor may want files or packages of its own
            raise NibbletuneError(
                f"nibbletune cannot lay out images for {base.source} ({config.model_type}): "
                f"{' '.join(str(error).split())[:200]}"
            ) from error

    @property
    def as_text(self) -> str:
        """What to write for an image, where the chat template has no way of its own."""
        around = (getattr(self._processor, f"vision_{end}_token", "") for end in ("start", "end"))
        return self.placeholder.join(around)

    def __call__(self, picture: Any, size: int | None) -> LaidOut:
        try:
            found = self._processed(self.placeholder, picture, size)
        except ValueError as error:  # such as sides that are too unequal
            raise NibbletuneError(f"the model cannot take this image: {error}") from None
        ((span,),), tokens = found.pop("text_replacement_offsets"), found["input_ids"].shape[1]
        others = found.keys() - {"input_ids", "attention_mask", *_TYPES}
        return LaidOut(span["replacement"], tokens, {name: found[name] for name in others})

    def settings_for(self, size: int | None) -> dict[str, Any]:
        """Those with which the image processor enlarges no image beyond that size."""
        own = dict(getattr(self._images, "size", None) or {})
        if size and (most := getattr(self._images, "max_soft_tokens", None)):
            side = self._images.patch_size * self._images.pooling_kernel_size
            enough = (budget for budget in _GEMMA_BUDGETS if budget >= (size / side) ** 2)
            return {"max_soft_tokens": min(next(enough, most), most)}
        if not size or not own.get("longest_edge"):
            return {}
        bound = size**2 if self._counts_pixels else size
        return {"size": {name: min(edge, bound) for name, edge in own.items() if edge}}

    def needs_shrinking(self, size: int | None) -> bool:
        """Whether those settings bound only an image's area."""
        settings = self.settings_for(size)
        return bool(settings) and (self._counts_pixels or "size" not in settings)

    def size_for_small_images(self, longest_side: int) -> int | None:
        """SmolVLM would enlarge any image to 17 tiles, which show no more than one does."""
        tile = dict(getattr(self._images, "max_image_size", None) or {}).get("longest_edge")
        if not tile or not getattr(self._images, "do_image_splitting", False):
            return None
        wanted, own = math.ceil(longest_side / tile) * tile, self._images.size["longest_edge"]
        is_costly = self._processor.image_seq_len * (own / tile) ** 2 >= _MANY_TOKENS
        return wanted if is_costly and wanted < own else None

    def write_settings(self, folder: Path, size: int | None) -> None:
        """Into a merged model's copies, so that other programs see images as it was taught to."""
        for path in filter(Path.exists, (folder / _SETTINGS, folder / _IMAGE_SETTINGS)):
            whole = json.loads(path.read_bytes())
            own = whole.get("image_processor") if path.name == _SETTINGS else whole
            if isinstance(own, dict) and (changes := self.settings_for(size)):
                for older in ("min_pixels", "max_pixels"):  # they would overrule the size
                    own.pop(older, None)
                own.update(changes)
                path.write_text(json.dumps(whole, indent=2) + "\n")

    @property
    def _counts_pixels(self) -> bool:
        """Qwen's edges are areas."""
        return hasattr(self._images, "merge_size")

    def _processed(self, text: str, picture: Any, size: int | None) -> dict[str, Any]:
        options = {"add_special_tokens": False, "return_text_replacement_offsets": True}
        options |= {"padding": False, **self.settings_for(size)}
        with self._lock:
            found = self._processor(text=[text], images=[[picture]], return_tensors="pt", **options)
        return dict(found)

    def _learn_types(self, tokenizer: Any) -> None:
        """And makes sure that the processor does no more than put text in the image's place."""
        from PIL import Image

        found = self._processed(f"a {self.placeholder}b", Image.new("RGB", (64, 64)), 64)
        tokens, ((span,),) = found["input_ids"], found["text_replacement_offsets"]
        ours = tokenizer(f"a {span['replacement']}b", add_special_tokens=False, verbose=False)
        self.type_names = [name for name in _TYPES if name in found]
        marks = tokens == self.image_token
        is_marked = all(torch.equal(found[name].bool(), marks) for name in self.type_names)
        if ours.input_ids != tokens[0].tolist() or not is_marked or not marks.any():
            raise ValueError("its processor does more than put tokens in an image's place.")


def _processor(base: BaseRecord, config: Any, images: Any, tokenizer: Any) -> Any:
    """Without its parts for video and sound, which need torchvision and other packages."""
    file = stored_file(base, _SETTINGS)
    settings = json.loads(Path(file).read_bytes()) if file else {}
    name = settings.get("processor_class") or PROCESSOR_MAPPING_NAMES[config.model_type]
    if name == "PixtralProcessor":
        return _Pixtral(images, tokenizer, settings)
    stock = getattr(transformers, "Idefics3Processor" if name == "SmolVLMProcessor" else name)
    kind: Any = type(
        stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: object}
    )
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images}
    processor = kind.from_dict(settings | parts | {"tokenizer": tokenizer})
    for absent in (name for name in parts if getattr(processor, name) is None):
        delattr(processor, absent)
    return processor


class _Pixtral:
    """transformers' own cannot be imported without torchvision. Each row of patches is a line."""

    def __init__(self, images: Any, tokenizer: Any, settings: dict[str, Any]) -> None:
        self._images, self._tokenizer = images, tokenizer
        self._side = settings.get("patch_size", 16) * settings.get("spatial_merge_size", 1)
        self.image_token = settings.get("image_token", "[IMG]")
        self._break = settings.get("image_break_token", "[IMG_BREAK]")
        self._end = settings.get("image_end_token", "[IMG_END]")

    def __call__(self, text: list[str], images: Any, **options: Any) -> dict[str, Any]:
        size, ((picture,),) = {"size": options["size"]} if "size" in options else {}, images
        if max(picture.size) <= self._side:  # Mistral 3 fails on an image of one token
            picture = picture.resize((2 * self._side, 2 * self._side))
        found = dict(self._images([picture], patch_size=self._side, return_tensors="pt", **size))
        rows, columns = (found["image_sizes"][0] // self._side).tolist()
        lines = self._break.join([self.image_token * columns] * rows) + self._end
        whole = text[0].replace(self.image_token, lines)
        tokens = self._tokenizer([whole], add_special_tokens=False, verbose=False).input_ids
        spans = [[{"replacement": lines}]]
        return found | {"input_ids": torch.tensor(tokens), "text_replacement_offsets": spans}
