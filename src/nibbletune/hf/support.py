"""The kinds of model that `train` and `eval` refuse, because they would treat them wrongly."""

from typing import Any

import transformers

from nibbletune.errors import NibbletuneError

_OWN_LOOP = "Adapt it with nibbletune.get_peft_model, and train it with transformers' Trainer."


def require_text_decoder(config: Any, name: str, architecture: str | None = None) -> None:
    """transformers has causal classes for these too, which are their decoders alone."""
    if (architecture or (config.architectures or [""])[0]).endswith("ForCausalLM"):
        return
    require_no_speech(config, name)
    if config.is_encoder_decoder:
        raise NibbletuneError(
            f"{name} is an encoder-decoder model ({config.model_type}), and as a causal language "
            "model it would lose its encoder. Leave --task out, or choose another."
        )


def require_no_speech(config: Any, name: str) -> None:
    speech = (
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        transformers.MODEL_FOR_CTC_MAPPING,
        transformers.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING,
    )
    if any(type(config) in table for table in speech):
        raise NibbletuneError(
            f"{name} is a speech model ({config.model_type}), and of those, the commands "
            f"transcribe with Whisper and classify with wav2vec2 and its like. {_OWN_LOOP}"
        )
