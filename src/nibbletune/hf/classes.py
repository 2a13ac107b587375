"""Which of transformers' classes a checkpoint is loaded in."""

from typing import Any

import torch
import transformers

from nibbletune.adapters.config import TaskType
from nibbletune.errors import NibbletuneError
from nibbletune.hf.absent_towers import towers_may_be_absent
from nibbletune.hf.media_models import classified_kind, is_pipeline, transcribes
from nibbletune.hf.support import require_text_decoder

# A head is named by peft's word for it. These have a class for each type of model.
_HEADS = {
    TaskType.SEQ_CLS: ("SequenceClassification", "classifier"),
    TaskType.TOKEN_CLS: ("TokenClassification", "tagger"),
    TaskType.SEQ_2_SEQ_LM: ("Seq2SeqLM", "encoder-decoder for text"),
}
_MEDIA_HEADS = {"image": "ImageClassification", "sound": "AudioClassification"}
LABEL_HEADS = (TaskType.SEQ_CLS, TaskType.TOKEN_CLS)


def can_have(config: Any, head: TaskType) -> bool:
    return type(config) in _auto_class(head, config)._model_mapping


def label_head_of(architecture: str) -> TaskType | None:
    if architecture.endswith(tuple(f"For{name}" for name in _MEDIA_HEADS.values())):
        return TaskType.SEQ_CLS
    return next((h for h in LABEL_HEADS if architecture.endswith(f"For{_HEADS[h][0]}")), None)


def _auto_class(head: TaskType, config: Any) -> Any:
    if head == TaskType.SEQ_CLS and (kind := classified_kind(config)):
        return getattr(transformers, f"AutoModelFor{_MEDIA_HEADS[kind]}")
    if head == TaskType.SEQ_2_SEQ_LM and transcribes(config):
        return transformers.AutoModelForSpeechSeq2Seq
    return getattr(transformers, f"AutoModelFor{_HEADS[head][0]}")


def model_class(config: Any, head: TaskType | None, architecture: str | None) -> Any:
    """`architecture` is the class that an adapter's keys belong to. No `head` means as stored."""
    if head in _HEADS:
        if not can_have(config, head):
            raise NibbletuneError(
                f"transformers has no {_HEADS[head][1]} among its {config.model_type} models."
            )
        return _auto_class(head, config)
    if head == TaskType.FEATURE_EXTRACTION:
        stored = (config.architectures or [""])[0]  # T5's encoder is stored without its decoder
        alone = stored.endswith("EncoderModel")
        return getattr(transformers, stored if alone else "", transformers.AutoModel)
    if head == TaskType.CAUSAL_LM:
        require_text_decoder(config, config.name_or_path, architecture)
    if architecture and architecture == whole_architecture(config):
        return transformers.AutoModelForMultimodalLM
    named = getattr(transformers, architecture or (config.architectures or [""])[0], None)
    # Only the Auto class gives a text model its own part of a larger config.
    text_part = has_towers(config) and getattr(named, "config_class", None) is type(
        config.get_text_config()
    )
    if head is None and hasattr(named, "from_pretrained") and not text_part:
        return named
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if whole_architecture(config):
        return transformers.AutoModelForMultimodalLM
    if head is None:
        return transformers.AutoModel
    raise NibbletuneError(f"A {config.model_type} model is not a causal language model.")


def has_towers(config: Any) -> bool:
    """Whether the text model is one part of several, beside those for images or sound."""
    if not isinstance(config, transformers.PreTrainedConfig) or classified_kind(config):
        return False
    return not config.is_encoder_decoder and config.get_text_config() is not config


def whole_architecture(config: Any) -> str | None:
    """The class that generates text and keeps the towers, if the checkpoint has any."""
    known = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    if not has_towers(config) or type(config) not in known:
        return None
    whole, stored = known[type(config)].__name__, (config.architectures or [""])[0]
    return whole if stored == whole or not stored.endswith("ForCausalLM") else None


def without_weights(config: Any, head: TaskType | None, architecture: str | None = None) -> Any:
    """The model's layers and their shapes, on the meta device."""
    if is_pipeline(config):
        return config.skeleton()
    chosen = model_class(config, head, architecture)
    with torch.device("meta"), towers_may_be_absent(config):
        if issubclass(chosen, transformers.PreTrainedModel):
            return chosen._from_config(config)
        return chosen.from_config(config, trust_remote_code=False)
