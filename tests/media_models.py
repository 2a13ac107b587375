"""Tiny classifiers of images and sounds, a tiny Whisper, and the stock tools' results for them."""

import json

import media_files
import tiny
import torch
import transformers

_BLOCKS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_BLOCKS |= {"intermediate_size": 128}
_SQUARE = {"height": 28, "width": 28}
_CROPPED = {"size": {"shortest_edge": 32}, "crop_size": _SQUARE}
_WAVES = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": media_files.RATE}
# The Hub's checkpoints: with ImageNet's head, with none, and with a head for letters.
CLASSIFIERS = {
    "ViT": (
        "ViTForImageClassification",
        _BLOCKS | {"image_size": 28, "patch_size": 7, "num_labels": 10},
        {"image_processor_type": "ViTImageProcessor", "size": _SQUARE},
    ),
    "DINOv2": (
        "Dinov2Model",
        _BLOCKS | {"image_size": 56, "patch_size": 14},
        {"image_processor_type": "BitImageProcessor", **_CROPPED},
    ),
    "ResNet": (
        "ResNetForImageClassification",
        {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [1, 2], "num_labels": 10},
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "crop_pct": 0.875},
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        _BLOCKS
        | {"conv_dim": [32] * 3, "conv_stride": [8, 8, 5], "conv_kernel": [10, 8, 5]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
        _WAVES,
    ),
}


def save_perturbed(folder, architecture, settings, preprocessor):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    stored = {
        n: t for n, t in model.state_dict().items() if "masked_spec" not in n
    }  # as on the Hub
    model.save_pretrained(folder, state_dict=stored)
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def save_classifier(name, folder):
    return save_perturbed(folder, *CLASSIFIERS[name])


def _inputs(folder, row):
    if "image" in row:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        return processor(media_files.picture_at(row["image"]), return_tensors="pt")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    sound = media_files.sound_at(row["audio"])
    return extractor(sound, sampling_rate=media_files.RATE, return_tensors="pt")


def class_loss(model, tokenizer, rows):
    labels = (torch.tensor([model.config.label2id[row["label"]]]) for row in rows)
    pairs = zip(rows, labels, strict=True)
    losses = [model(**_inputs(model.name_or_path, row), labels=own).loss for row, own in pairs]
    return sum(losses) / len(rows)


def best_label(folder, rows):
    kind = "Image" if "image" in rows[0] else "Audio"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(folder)
    return [
        model.config.id2label[int(model(**_inputs(folder, row)).logits.argmax())] for row in rows
    ]


_WHISPER_TOKENS = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|fr|>", "<|translate|>"]
_WHISPER_TOKENS += ["<|transcribe|>", "<|notimestamps|>"]


def save_whisper(folder, *, multilingual=True):
    """Its window is one second. As in the real ones, the special tokens come after the words."""
    letters = sorted(tiny.pre_tokenizers.ByteLevel.alphabet())
    ids = {word: index for index, word in enumerate([*letters, *_WHISPER_TOKENS])}
    end, start = ids["<|endoftext|>"], ids["<|startoftranscript|>"]
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end}
    tokens |= {"decoder_start_token_id": start}
    sizes = {
        "vocab_size": len(ids),
        "d_model": 64,
        "num_mel_bins": 20,
        "begin_suppress_tokens": None,
    }
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 128}
    sizes |= {"max_source_positions": 50, "max_target_positions": 48}
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1}
    extractor |= {"feature_size": 20, "processor_class": "WhisperProcessor"}
    save_perturbed(folder, "WhisperForConditionalGeneration", sizes | tokens, extractor)
    transformers.WhisperTokenizer(
        vocab=ids, merges=[], extra_special_tokens=_WHISPER_TOKENS[1:]
    ).save_pretrained(folder)
    settings = tokens | {"no_timestamps_token_id": ids["<|notimestamps|>"], "max_length": 48}
    settings |= {"suppress_tokens": [ids["#"], start], "begin_suppress_tokens": [end]}
    if multilingual:
        settings["lang_to_id"] = {name: ids[name] for name in ("<|en|>", "<|fr|>")}
        settings["task_to_id"] = {name: ids[f"<|{name}|>"] for name in ("transcribe", "translate")}
    settings["is_multilingual"] = multilingual
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


TRANSCRIPTS = [{"audio": row["audio"], "text": f"a {row['label']}"} for row in media_files.SOUNDS]


def transcript_loss(model, tokenizer, rows):
    """In French."""
    opening = tokenizer.convert_tokens_to_ids(["<|fr|>", "<|transcribe|>", "<|notimestamps|>"])
    words = (tokenizer.encode(f" {row['text']}", add_special_tokens=False) for row in rows)
    answers = [torch.tensor([*opening, *each, tokenizer.eos_token_id]) for each in words]
    labels = torch.nn.utils.rnn.pad_sequence(answers, True, -100)
    features = torch.cat([_inputs(model.name_or_path, row).input_features for row in rows])
    return model(input_features=features, labels=labels).loss


def transcripts(folder, rows, limit=6):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    written = (model.generate(**_inputs(folder, row), max_new_tokens=limit)[0] for row in rows)
    return [tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in written]
