"""The GGUF file that a MODEL argument names: on disk, on the Hub or in Ollama. Imports no torch."""

import json
import os
import re
from pathlib import Path

from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats import file_names

OLLAMA = "ollama:"
_ON_THE_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?([\w.-]+/[\w.-]+):([\w./-]+)")
_IN_OLLAMA = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_PART_NUMBER = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
_MODEL_LAYER, _ADAPTER_LAYER = (f"application/vnd.ollama.image.{n}" for n in ("model", "adapter"))


def is_gguf(name: object) -> bool:
    path = Path(name := str(name))
    if path.is_dir():  # as `merge` writes
        return (path / file_names.GGUF_MODEL).is_file() and not (path / "config.json").exists()
    if path.is_file():
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    return name.startswith(OLLAMA) or bool(_ON_THE_HUB.fullmatch(name))


def lasting_name(name: str) -> str:
    """One that means the same from any folder. A link keeps its name, which tells the parts."""
    path = Path(name)
    if path.is_file():
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.exists() else name


def gguf_file(name: str, revision: str | None = None) -> Path:
    """Downloaded if need be, with its other parts."""
    if (path := Path(name)).exists():
        return path / file_names.GGUF_MODEL if path.is_dir() else path
    if name.startswith(OLLAMA):
        return _in_ollama(name.removeprefix(OLLAMA))
    match = _ON_THE_HUB.fullmatch(name)
    assert match
    return _on_the_hub(match[1], match[2], revision)


def _in_ollama(name: str) -> Path:
    stores = [os.environ["OLLAMA_MODELS"]] if os.environ.get("OLLAMA_MODELS") else _STORES
    found = {
        (*file.parts[-4:-1], file.name): file
        for store in reversed(stores)
        for file in Path(store).expanduser().glob("manifests/*/*/*/*")
    }
    match = _IN_OLLAMA.fullmatch(name.lower())
    parts = (*match[1].split("/"), match[2] or "latest") if match else ()
    parts = ("library", *parts) if len(parts) == 2 else parts
    manifests = [
        f for key, f in found.items() if tuple(map(str.lower, key[-len(parts) :])) == parts
    ]
    if not manifests:
        names = sorted("/".join(key[1:3]).removeprefix("library/") + f":{key[3]}" for key in found)
        raise NibbletuneError(
            f"Ollama has no model named '{name}' in {stores[0]}. "
            f"It has {some_of(names) or 'none'}. Run `ollama pull` for it, or set OLLAMA_MODELS "
            "to the folder that Ollama keeps models in."
        )
    try:
        listed = json.loads(manifests[0].read_bytes())["layers"] or ()
        layers = {layer["mediaType"]: layer["digest"] for layer in listed}
        digest = re.fullmatch(r"sha256:([0-9a-f]{64})", layers.get(_MODEL_LAYER, ""))
    except (ValueError, KeyError, TypeError):
        raise NibbletuneError(f"{manifests[0]} is damaged. Run `ollama pull` again.") from None
    if _ADAPTER_LAYER in layers:
        raise NibbletuneError(f"Ollama's {name} has an adapter. Name its base, or the run itself.")
    if not (digest and (blob := manifests[0].parents[4] / f"blobs/sha256-{digest[1]}").is_file()):
        raise NibbletuneError(
            f"Ollama's {name} has no GGUF file on this machine. Run `ollama pull` for it."
        )
    return blob


def _on_the_hub(repository: str, tag: str, revision: str | None) -> Path:
    from nibbletune.hf import downloads  # slow to import

    files = [name for name in downloads.names_in(repository, revision) if name.endswith(".gguf")]
    wholes = {_PART_NUMBER.sub("", name) for name in files if "mmproj" not in name.lower()}
    ending = re.compile(rf"(.*[-./])?{re.escape(tag)}(\.gguf)?", re.IGNORECASE)
    chosen = sorted(filter(ending.fullmatch, wholes), key=len)
    # Beside X-Q4_K_M there may be X-UD-Q4_K_M, which has a tag of its own.
    stems = [name.lower().removesuffix(f"{tag.lower()}.gguf") for name in chosen]
    if not chosen or not all(stem.startswith(stems[0]) for stem in stems):
        how_many, shown = ("several", chosen) if chosen else ("no", sorted(wholes))
        raise NibbletuneError(
            f"{repository} has {how_many} GGUF files for '{tag}'. It has "
            f"{some_of(shown, 30) or 'none at all'}. A file's whole name may follow the colon."
        )
    parts = sorted(name for name in files if _PART_NUMBER.sub("", name) == chosen[0])
    return [downloads.fetched(repository, name, revision) for name in parts][0]  # noqa: RUF015
