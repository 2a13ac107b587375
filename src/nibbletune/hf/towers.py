"""The text model inside a checkpoint that also has towers for images or sound."""

from typing import Any

from nibbletune.hf.classes import has_towers


def text_model(model: Any) -> Any:
    return model.get_decoder() if has_towers(model.config) else model


def tower_names(model: Any) -> list[str]:
    """The largest modules that hold neither the text model nor a head."""
    decoder = text_model(model)
    if decoder is model:
        return []
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    used = [name for name, module in model.named_modules() if module in (decoder, *heads)]
    parents = {name[:at] for name in used for at, letter in enumerate(name) if letter == "."}
    return [
        name
        for name, module in model.named_modules()
        if name
        and name.rpartition(".")[0] in ("", *parents - set(used))
        and name not in (*used, *parents)
        and any(True for _ in module.parameters())
    ]
