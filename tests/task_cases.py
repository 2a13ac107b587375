"""For each task: a tiny model in its published class, some rows, and the stock tools' results."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import media_files
import media_models
import tiny
import torch
import transformers
import vision_models
from tokenizers import processors

from nibbletune.data.columns import Columns
from nibbletune.hf.recomputation import recomputing
from nibbletune.models.sources import resolve
from nibbletune.objectives.table import own_objective
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.table import own_task

SIZES = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "intermediate_size": 64, "max_position_embeddings": 64}
SIZES |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pad_token_id": 2}
TEXTS = [f"{word} {'x' * (n * 3 % 11)}{n}" for n, word in enumerate(["up", "down", "left"] * 4)]


def framing_tokenizer(single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", types=True):
    tokenizer = tiny.build_tokenizer(None, special=["<s>", "</s>", "<pad>", "<mask>"])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single, pair, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    names = ["input_ids", *["token_type_ids"] * types, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        model_input_names=names,
        model_max_length=64,
    )


def save_random(folder, cls, tokenizer, **settings):
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_bert(folder, cls=transformers.BertForMaskedLM, **changes):
    return save_random(folder, cls, framing_tokenizer(), **SIZES | changes)


def save_decoder(folder):
    return tiny.save_model(folder, template=None)


def save_t5(folder):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    sizes |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "dropout_rate": 0.0}
    tokens = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 2, "decoder_start_token_id": 2}
    tokenizer = framing_tokenizer("$A </s>", "$A </s> $B </s>", types=False)
    return save_random(folder, transformers.T5ForConditionalGeneration, tokenizer, **sizes | tokens)


def save_bart(folder, cls=transformers.BartForConditionalGeneration):
    sizes = {"d_model": 32, "vocab_size": tiny.VOCABULARY, "max_position_embeddings": 64}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 64}
    tokens = {"pad_token_id": 2, "bos_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1}
    save_random(folder, cls, framing_tokenizer(types=False), dropout=0.0, **sizes | tokens)
    tiny.edit_json(folder / "generation_config.json", num_beams=4, min_length=20)  # for summaries
    return folder


def save_sentence_model(folder, pooling="mean", dense=False, **changes):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    bare = save_bert(folder.with_name("bare"), transformers.BertModel, **changes)
    layers = [modules.Transformer(str(bare)), modules.Pooling(32, pooling)]
    layers += [modules.Dense(layers[1].get_embedding_dimension(), 24)] * dense
    SentenceTransformer(modules=[*layers, modules.Normalize()], device="cpu").save(str(folder))
    return folder


def texts_of(tokenizer, rows):
    columns = [[row[key] for row in rows] for key in ("text", "text_pair") if key in rows[0]]
    return tokenizer(*columns, padding=True, return_tensors="pt")


def causal_loss(model, tokenizer, rows):
    texts = [row["prompt"] + row["completion"] + "</s>" for row in rows]
    tokenizer.pad_token = "<s>"
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    for row, own in zip(rows, labels, strict=True):
        own[: len(row["prompt"])] = -100
    return model(inputs.input_ids, inputs.attention_mask, labels=labels).loss


def seq2seq_loss(model, tokenizer, rows):
    prompts, answers = ([row[key] for row in rows] for key in ("prompt", "completion"))
    inputs = tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt")
    inputs.labels[inputs.labels == tokenizer.pad_token_id] = -100
    return model(**inputs).loss


def class_loss(model, tokenizer, rows):
    labels = torch.tensor([model.config.label2id[row["label"]] for row in rows])
    return model(**texts_of(tokenizer, rows), labels=labels).loss


def several_loss(model, tokenizer, rows):
    names = model.config.id2label.values()
    labels = torch.tensor([[name in row["labels"] for name in names] for row in rows])
    return model(**texts_of(tokenizer, rows), labels=labels.float()).loss


def number_loss(model, tokenizer, rows):
    labels = torch.tensor([row["score"] for row in rows])
    return model(**texts_of(tokenizer, rows), labels=labels).loss


def word_starts(words):
    """One token for each byte, after <s>. The space before a word is its first token."""
    return [1 + len(" ".join(words[:count])) for count in range(len(words))]


def tag_loss(model, tokenizer, rows):
    inputs = texts_of(tokenizer, [{"text": " ".join(row["tokens"])} for row in rows])
    labels = torch.full_like(inputs.input_ids, -100)
    for row, own in zip(rows, labels, strict=True):
        own[word_starts(row["tokens"])] = torch.tensor(
            [model.config.label2id[t] for t in row["tags"]]
        )
    return model(**inputs, labels=labels).loss


def ranking_loss(model, tokenizer, rows):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    columns = [model.preprocess([row[key] for row in rows]) for key in rows[0]]
    return MultipleNegativesRankingLoss(model)(columns, None)


def written(folder, rows):
    model, tokenizer = tiny.load_stock(folder), transformers.AutoTokenizer.from_pretrained(folder)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    options = {"do_sample": False, "max_new_tokens": 6, "return_full_text": False}
    options["clean_up_tokenization_spaces"] = False
    return [pipe(row["prompt"], **options)[0]["generated_text"] for row in rows]


def answered(folder, rows):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = (tokenizer(row["prompt"], return_tensors="pt") for row in rows)
    answers = (model.generate(**prompt, max_new_tokens=6)[0] for prompt in prompts)
    return [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]


def classified(folder, rows):
    pipe = transformers.pipeline("text-classification", str(folder), device="cpu", top_k=None)
    return pipe([{key: row[key] for key in row if "text" in key} for row in rows])


def best_label(folder, rows):
    return [scores[0]["label"] for scores in classified(folder, rows)]


def likely_labels(folder, rows):
    return [
        sorted(s["label"] for s in each if s["score"] > 0.5) for each in classified(folder, rows)
    ]


def numbers(folder, rows):
    return [scores[0]["score"] for scores in classified(folder, rows)]


def tagged(folder, rows):
    pipe = transformers.pipeline(
        "token-classification", str(folder), device="cpu", ignore_labels=[]
    )
    found = [{t["index"]: t["entity"] for t in pipe(" ".join(row["tokens"]))} for row in rows]
    return [[f[at] for at in word_starts(r["tokens"])] for f, r in zip(found, rows, strict=True)]


def open_sentence_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def vectors(folder, rows):
    return open_sentence_model(folder).encode([row["anchor"] for row in rows]).tolist()


@dataclass(frozen=True)
class Case:
    task: str
    save: Callable  # the base model, into a folder
    rows: list
    stock_class: str | None  # None for sentence-transformers
    stock_loss: Callable
    stock_predictions: Callable  # from a merged model's folder
    metric: str
    flags: tuple = ()  # where the task cannot be inferred

    @property
    def has_media(self):
        return bool({"image", "images", "audio"} & self.rows[0].keys())

    @property
    def questions(self):
        """The rows without their answers."""
        asked = ("prompt", "text", "text_pair", "tokens", "anchor", "image", "images", "audio")
        asked = ("audio",) if self.task == "transcribe" else asked
        return [{key: row[key] for key in asked if key in row} for row in self.rows]


def our_loss(run, data, device="cpu", recomputed=0):
    """With the model, which has the gradients, and the tokenizer."""
    source, model = resolve(run), tiny.load(run, device=device)
    task = own_task(source).as_stored(source)
    model.set_adapter("default")
    reader = Reader.of(source, Columns(), None, task, None)
    examples = list(reader.read([data]).examples)
    with task.runner(model) as runner, recomputing(model, recomputed):
        model.train()
        return own_objective(task).accumulate_gradients(runner, examples), model, reader.tokenizer


def assert_stock_gradients(model, adapted):
    theirs = {
        name.removeprefix("base_model.model.")
        .replace(".default", "")
        .replace(".modules_to_save", ""): weight.grad
        for name, weight in adapted.named_parameters()
        if weight.requires_grad
    }
    ours = {name: p for name, p in model.named_parameters() if p.requires_grad}
    ours = {name: p for name, p in ours.items() if ".adapters." not in name}
    ours |= model._active.parameters()
    assert ours.keys() == theirs.keys()
    found, wanted = (
        torch.cat([grad.flatten().cpu() for grad in grads])
        for grads in (
            [ours[name].grad for name in ours if "lora" in name],
            [theirs[name] for name in ours if "lora" in name],
        )
    )
    assert tiny.error(found, wanted) < 1e-3
    for name in (name for name in ours if "lora" not in name):
        assert tiny.error(ours[name].grad.cpu(), theirs[name]) < 1e-3


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


EXCHANGES = [{"prompt": f"{text}: ", "completion": text.split()[0]} for text in TEXTS]
LABELLED = [{"text": text, "label": text.split()[0]} for text in TEXTS]
PAIRS = [row | {"text_pair": "or " * (n % 3 + 1)} for n, row in enumerate(LABELLED)]
SEVERAL = [{"text": text, "labels": ["a", "b", "c"][n % 2 : n % 4]} for n, text in enumerate(TEXTS)]
PRICES = [{"text": text, "score": 90_000.5 + 7_000 * (n % 3)} for n, text in enumerate(TEXTS)]
TAGGED = [
    {"tokens": ["go", *text.split()], "tags": ["O", "B-way", ["I-way", "O", "B-n"][n % 3]]}
    for n, text in enumerate(TEXTS)
]
TRIPLES = [{"anchor": t, "positive": f"to {t[::-1]}", "negative": f"no {t}"} for t in TEXTS]

_TEXT = "AutoModelForSequenceClassification"
_HALVES = "AutoModelForSeq2SeqLM"
_SMOL = vision_models.VISIONS["SmolVLM"]
CASES = {
    "causal-lm": Case(
        "causal-lm", save_decoder, EXCHANGES, "AutoModelForCausalLM", causal_loss, written, "loss"
    ),
    "classify": Case("classify", save_bert, PAIRS, _TEXT, class_loss, best_label, "micro_f1"),
    "classify by a decoder": Case(
        "classify",
        save_decoder,
        LABELLED,
        _TEXT,
        class_loss,
        best_label,
        "micro_f1",
        ("--task", "classify"),
    ),
    "several labels": Case(
        "classify", save_bert, SEVERAL, _TEXT, several_loss, likely_labels, "micro_f1"
    ),
    "regress": Case("regress", save_bert, PRICES, _TEXT, number_loss, numbers, "rmse"),
    "regress by a decoder": Case(
        "regress", save_decoder, PRICES, _TEXT, number_loss, numbers, "rmse", ("--task", "regress")
    ),
    "tag": Case(
        "tag", save_bert, TAGGED, "AutoModelForTokenClassification", tag_loss, tagged, "entity_f1"
    ),
    "embed": Case(
        "embed", save_sentence_model, TRIPLES, None, ranking_loss, vectors, "recall_at_1"
    ),
    "T5": Case("seq2seq", save_t5, EXCHANGES, _HALVES, seq2seq_loss, answered, "loss"),
    "BART": Case("seq2seq", save_bart, EXCHANGES, _HALVES, seq2seq_loss, answered, "loss"),
    "images in a chat": Case(
        "causal-lm",
        _SMOL.save,
        vision_models.ROWS,
        _SMOL.architecture,
        _SMOL.loss,
        _SMOL.answers,
        "loss",
    ),
    "classify images": Case(
        "classify",
        partial(media_models.save_classifier, "ViT"),
        media_files.PICTURES,
        "AutoModelForImageClassification",
        media_models.class_loss,
        media_models.best_label,
        "accuracy",
    ),
    "classify sounds": Case(
        "classify",
        partial(media_models.save_classifier, "wav2vec2"),
        media_files.SOUNDS,
        "AutoModelForAudioClassification",
        media_models.class_loss,
        media_models.best_label,
        "accuracy",
    ),
    "transcribe": Case(
        "transcribe",
        media_models.save_whisper,
        media_models.TRANSCRIPTS,
        "AutoModelForSpeechSeq2Seq",
        media_models.transcript_loss,
        media_models.transcripts,
        "wer",
        ("--language", "fr"),
    ),
}
