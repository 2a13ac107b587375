"""Telling from its config whether a model takes images or sound."""

from typing import Any, Literal

import transformers

PIPELINE_TYPE = "diffusers"


def is_pipeline(config: Any) -> bool:
    return bool(config.model_type == PIPELINE_TYPE)


def transcribes(config: Any) -> bool:
    return config.model_type == "whisper" and not _is_a_decoder_alone(config)


def classified_kind(config: Any) -> Literal["image", "sound"] | None:
    """What a classifier that is built on the model reads, unless that is text."""
    if _is_a_decoder_alone(config):
        return None
    if type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING:
        return "sound"
    sees = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    reads = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return "image" if sees and not reads else None


def reads_text(config: Any) -> bool:
    """Whether its input is tokens, perhaps with images among them."""
    return not (is_pipeline(config) or classified_kind(config))


def has_vision_tower(config: Any) -> bool:
    """Beside a decoder that writes."""
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_one = getattr(config, "vision_config", None) is not None
    return is_known and has_one and not config.is_encoder_decoder


def _is_a_decoder_alone(config: Any) -> bool:
    return str((config.architectures or [""])[0]).endswith("ForCausalLM")
