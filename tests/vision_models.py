"""A tiny vision-language model of each family, and its inputs as the stock tools make them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import families
import media_files
import tiny
import torch
import transformers
from families import GEMMA_VISION, HEADS, QWEN_VISION, TEXT, VISION, WINDOWED

WORDS = 272
FIRST = len(families.SPECIAL_TOKENS)  # the id of a family's first token of its own
_WORDS = {"vocab_size": WORDS}
_TEMPLATE = tiny.CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)


def by_the_processor(folder, text, images):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return dict(processor(text=[text], images=[images], return_tensors="pt"))


def _with_texts(folder, text, placeholder, texts, pixels):
    """For the processors that cannot be loaded without torchvision."""
    parts = zip(text.split(placeholder), [*texts, ""], strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("".join(map("".join, parts)), return_tensors="pt").input_ids
    return {"input_ids": tokens, **pixels}


def _pixels(folder, images, **options):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return dict(processor(images, return_tensors="pt", **options))


def as_qwen(folder, text, images):
    pixels = _pixels(folder, images)
    texts = ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in pixels["image_grid_thw"]]
    inputs = _with_texts(folder, text, "<|image_pad|>", texts, pixels)
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == FIRST).int()}


def as_gemma_4(folder, text, images):
    pixels = _pixels(folder, images)
    counts = pixels.pop("num_soft_tokens_per_image")
    texts = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts]
    inputs = _with_texts(folder, text, "<|image|>", texts, pixels)
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == FIRST).long()}


def as_pixtral(folder, text, images):
    pixels, texts = _pixels(folder, images, patch_size=28), []
    for height, width in pixels["image_sizes"].tolist():
        lines = ("[IMG]" * (width // 28) + "[IMG_BREAK]") * (height // 28)
        texts.append(lines.removesuffix("[IMG_BREAK]") + "[IMG_END]")
    return _with_texts(folder, text, "[IMG]", texts, pixels)


@dataclass(frozen=True)
class Vision:
    architecture: str
    settings: dict
    tokens: list  # the first stands for a piece of an image
    written: str  # by the chat template, for an image
    images: dict  # preprocessor_config.json
    processor: dict  # processor_config.json
    stock_inputs: Callable = by_the_processor
    named_tokens: dict = field(default_factory=dict)

    def save(self, folder):
        families.Family(self.architecture, self.settings).save(folder)
        tokenizer = tiny.build_tokenizer(
            _TEMPLATE.replace("IMAGE", self.written),
            special=[*families.SPECIAL_TOKENS, *self.tokens],
        )
        tokenizer.save_pretrained(folder)
        tiny.edit_json(folder / "tokenizer_config.json", extra_special_tokens=self.named_tokens)
        (folder / "preprocessor_config.json").write_text(json.dumps(self.images))
        (folder / "processor_config.json").write_text(json.dumps(self.processor))
        return folder

    def inputs(self, folder, row, *, answered):
        """With the number of tokens in the prompt."""
        images = list(map(media_files.picture_at, row["images"]))
        text = f"<|im_start|>user\n{self.written * len(images)}{row['prompt']}<|im_end|>\n"
        answer = f"{row['completion']}<|im_end|>" if answered else ""
        text += f"<|im_start|>assistant\n{answer}"
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if images:
            inputs = self.stock_inputs(folder, text, images)
        else:
            inputs = {"input_ids": tokenizer(text, return_tensors="pt").input_ids}
        return inputs, inputs["input_ids"].shape[1] - len(tokenizer(answer).input_ids)

    def loss(self, model, tokenizer, rows):
        total, count = 0, 0
        for row in rows:
            inputs, asked = self.inputs(model.name_or_path, row, answered=True)
            labels = inputs["input_ids"].clone()
            labels[:, :asked] = -100
            total += model(**inputs, labels=labels).loss * (labels.shape[1] - asked)
            count += labels.shape[1] - asked
        return total / count

    def answers(self, folder, rows):
        model = getattr(transformers, self.architecture).from_pretrained(
            folder, dtype=torch.float32
        )
        tokenizer, texts = transformers.AutoTokenizer.from_pretrained(folder), []
        for row in rows:
            inputs, asked = self.inputs(folder, row, answered=False)
            written = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, asked:]
            texts.append(tokenizer.decode(written, skip_special_tokens=True))
        return texts


def _towers(text, vision, **more):
    return {"text_config": text | _WORDS, "vision_config": vision, "image_token_id": FIRST} | more


def _qwen(name):
    family = families.FAMILIES[name]
    vision = QWEN_VISION | family.settings["vision_config"] | {"patch_size": 7}
    tokens = {"vision_start_token_id": FIRST + 1, "vision_end_token_id": FIRST + 2}
    size = {"shortest_edge": 14 * 14, "longest_edge": 56 * 56}
    return Vision(
        family.architecture,
        family.settings | _towers(family.settings["text_config"], vision, **tokens),
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 7, "size": size},
        {"processor_class": "Qwen3VLProcessor"},
        as_qwen,
    )


def _gemma_4(name, **text):
    settings = families.FAMILIES[name].settings
    text = settings["text_config"] | {"vocab_size_per_layer_input": WORDS} | text
    vision = GEMMA_VISION | {
        "patch_size": 2,
        "pooling_kernel_size": 2,
        "position_embedding_size": 64,
    }
    return Vision(
        "Gemma4ForConditionalGeneration",
        settings | _towers(text, vision),
        ["<|image|>", "<|image>", "<image|>", "<|audio>", "<audio|>"],
        "<|image|>",
        {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
        | {"patch_size": 2, "pooling_kernel_size": 2},
        {"processor_class": "Gemma4Processor"},
        as_gemma_4,
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>"},
    )


_SQUARE = {"height": 28, "width": 28}
_TILES = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TILES += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_LLAMA = HEADS | {"model_type": "llama"}
VISIONS = {
    "SmolVLM": Vision(
        "Idefics3ForConditionalGeneration",
        _towers(_LLAMA, VISION | {"patch_size": 7}, pad_token_id=0, scale_factor=2),
        ["<image>", *_TILES],
        "<image>",
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 56}}
        | {"max_image_size": {"longest_edge": 28}},
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    ),
    "Qwen3-VL": _qwen("Qwen3-VL"),
    "Qwen3.5": _qwen("Qwen3.5"),
    "Gemma 3": Vision(
        "Gemma3ForConditionalGeneration",
        _towers(WINDOWED, VISION, mm_tokens_per_image=4),
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": _SQUARE},
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        named_tokens={"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
        | {"eoi_token": "<end_of_image>"},
    ),
    "Gemma 4": _gemma_4("Gemma 4"),
    "Gemma 4 MoE": _gemma_4("Gemma 4 MoE", use_bidirectional_attention="vision"),
    "Mistral 3": Vision(
        "Mistral3ForConditionalGeneration",
        _towers(
            HEADS | {"model_type": "ministral3"},
            VISION | {"model_type": "pixtral", "head_dim": 32, "image_size": 84},
        ),
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        {"image_processor_type": "PixtralImageProcessorFast", "size": {"longest_edge": 84}}
        | {"patch_size": 14},
        {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
        as_pixtral,
    ),
    "LLaVA": Vision(
        "LlavaForConditionalGeneration",
        _towers(
            TEXT | {"model_type": "llama"},
            VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 2},
        ),
        ["<image>"],
        "<image>\n",
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 28}}
        | {"crop_size": _SQUARE},
        {"processor_class": "LlavaProcessor", "patch_size": 14, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
    ),
}

# Rows with one image, with none and with two.
ROWS = [
    {"images": [row["image"]], "prompt": "Colour?", "completion": row["label"]}
    for row in media_files.PICTURES[:7]
]
ROWS.insert(2, {"images": [], "prompt": "Anything?", "completion": "no"})
ROWS.insert(
    4, {"images": ROWS[0]["images"] + ROWS[5]["images"], "prompt": "2?", "completion": "ok"}
)
