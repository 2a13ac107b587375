"""What a MODEL argument names: a base model, and perhaps an adapter for it."""

import re
import shutil
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from nibbletune.adapters.config import TaskType
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats import atomic, checkpoints, peft, run
from nibbletune.formats.output import PROCESSOR_FILES
from nibbletune.hf import downloads, loading
from nibbletune.hf.classes import LABEL_HEADS, label_head_of, whole_architecture
from nibbletune.hf.gguf_names import is_gguf
from nibbletune.hf.hub import why_not_served
from nibbletune.hf.media_models import classified_kind, reads_text, transcribes
from nibbletune.hf.weight_files import stored_file
from nibbletune.models.names import could_exist, require_model_name

StrPath = str | PathLike[str]

_HEADS = {str(head): head for head in (TaskType.CAUSAL_LM, *LABEL_HEADS)}
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja")


@dataclass(frozen=True)
class Source:
    base: str
    revision: str | None = None
    head: TaskType | None = None  # to load it with; None for as stored
    adapter: Path | None = None
    record: run.RunRecord | None = None
    config_changes: dict[str, Any] = field(default_factory=dict)
    architecture: str | None = None  # the class that the adapter's keys belong to

    @property
    def original(self) -> run.BaseRecord:
        """The stored model that all this began from. A run's own base has only weights."""
        if self.adapter and self.record and self.base == str(self.adapter / run.BASE_FOLDER):
            first = self.record.base
            return first.model_copy(update={"source": first.locate(self.adapter) or self.base})
        return run.BaseRecord(source=self.base, revision=self.revision)

    @property
    def label_head(self) -> TaskType | None:
        """The head that it has, if that gives labels or numbers."""
        if self.head:
            return self.head if self.head in LABEL_HEADS else None
        return label_head_of(self.architecture or (self.config().architectures or [""])[0])

    def labels(self) -> list[str]:
        config = self.config()
        return [config.id2label[index] for index in range(config.num_labels)]

    def tokenizer(self) -> Any:
        if self.adapter and (self.adapter / "tokenizer_config.json").exists():
            return loading.load_tokenizer(str(self.adapter))
        return self.original_tokenizer()

    def original_tokenizer(self) -> Any:
        return loading.load_tokenizer(str(self.original.source), self.original.revision)

    def copy_preprocessing_to(self, folder: Path) -> Any:
        """Returns the tokenizer, or None: a model is worth saving even without one."""
        for name in PROCESSOR_FILES:
            own = self.adapter and stored_file(run.BaseRecord(source=str(self.adapter)), name)
            if file := own or stored_file(self.original, name):
                shutil.copyfile(file, folder / name)
        if not (reads_text(config := self.config()) or transcribes(config)):
            return None
        try:
            tokenizer = self.tokenizer()
        except NibbletuneError as error:
            log.warning(f"The result has no tokenizer. {error}")
            return None
        tokenizer.save_pretrained(folder)
        # A processor prefers this file, so it must not stand beside a template of the run's own.
        file = stored_file(self.original, loading.PROCESSOR_TEMPLATE_FILE)
        if file and tokenizer.chat_template == self.original_tokenizer().chat_template:
            shutil.copyfile(file, folder / loading.PROCESSOR_TEMPLATE_FILE)
        return tokenizer

    def config(self, **options: Any) -> Any:
        """A copy, which the caller may change."""
        if options:
            return loading.load_config(self.base, self.revision, **self.config_changes | options)
        return deepcopy(self._config)

    @cached_property
    def _config(self) -> Any:
        """Each reading of a Hub model's asks the Hub."""
        return loading.load_config(self.base, self.revision, **self.config_changes)

    def folders(self) -> list[str | Path]:
        recorded = self.record.base.source if self.record else None
        return [self.base, *filter(None, [self.adapter, recorded])]


def resolve(name: StrPath, *, base: str | None = None, **hub_options: Any) -> Source:
    """`base` overrides the one that an adapter names."""
    adapter = find_adapter(name, **hub_options)
    if adapter is None:
        return Source(str(name), hub_options.get("revision"))
    config, record = peft.read_config(adapter), run.read_record(adapter)
    head = _HEADS.get(str(config.task_type))
    named, revision = config.base_model_name_or_path, config.revision
    if record:
        named, revision = record.base.locate(adapter), record.base.revision
        if record.own_base and (adapter / run.BASE_FOLDER / "config.json").exists():
            named, revision = str(adapter / run.BASE_FOLDER), None
    if base:
        named, revision = base, None
    elif not named or not could_exist(named):
        raise NibbletuneError(
            f"Cannot find the base model of {name} ({named or 'it names none'}). Put it back, "
            "or name it with `merge --base` or PeftModel.from_pretrained(base, adapter)."
        )
    source = Source(named, revision, head, adapter, record)
    return as_recorded(source, record.base) if record else _as_its_tensors_say(source, adapter)


def as_recorded(source: Source, base: run.BaseRecord) -> Source:
    # Some runs on the text part of a larger model recorded that part's type as a change.
    changes = {key: value for key, value in base.config_changes.items() if key != "model_type"}
    if labels := changes.get("id2label"):  # JSON has only text for keys
        changes["id2label"] = {int(index): labels[index] for index in labels}
    return replace(
        source,
        head=base.head or source.head,
        config_changes=changes,
        architecture=base.architecture,
    )


def _as_its_tensors_say(source: Source, adapter: Path) -> Source:
    """peft records neither a classifier's labels nor the model's class."""
    if source.head in LABEL_HEADS:
        count = peft.stored_label_count(adapter)
        return replace(source, config_changes={"num_labels": count} if count else {})
    if not source.head and (count := peft.stored_label_count(adapter)):  # of images or sounds
        config = source.config()
        if classified_kind(config):
            changes = {"num_labels": count} if count != config.num_labels else {}
            return replace(source, head=TaskType.SEQ_CLS, config_changes=changes)
    if source.head == TaskType.CAUSAL_LM and peft.names_a_text_model(adapter):
        return replace(source, architecture=whole_architecture(source.config()))
    return source


def find_adapter(name: StrPath, **hub_options: Any) -> Path | None:
    """The local folder of an adapter, downloaded if need be. None for anything else."""
    require_model_name(str(name))
    downloads.ask_again()
    if is_gguf(name):
        return None

    def fetch(file: str) -> str | None:
        options = hub_options or downloads.if_downloaded(str(name), None, re.escape(file))
        try:
            return cached_file(
                str(name), file, _raise_exceptions_for_missing_entries=False, **options
            )
        except OSError as error:
            raise NibbletuneError(
                f"'{name}' is not a folder, and cannot be downloaded: {why_not_served(error)}"
            ) from error

    atomic.complete_interrupted_write(Path(name))
    config = fetch(peft.CONFIG_FILE)
    if config is None:
        unfinished = not Path(name, "config.json").exists() and checkpoints.stored_in(Path(name))
        if unfinished:
            raise NibbletuneError(
                f"{name} is an unfinished run. Finish it with `train --resume`, "
                f"or use its newest checkpoint, {unfinished[0].folder}."
            )
        return None
    for file in (peft.WEIGHTS_FILE, run.RECORD_FILE, *_TOKENIZER_FILES):
        fetch(file)
    if not Path(name).is_dir() and run.keeps_reference(Path(config).parent):
        fetch(run.REFERENCE_FILE)
    if not Path(name).is_dir() and run.owns_its_base(Path(config).parent):
        options = {key: value for key, value in hub_options.items() if key != "subfolder"}
        pattern = Path(hub_options.get("subfolder", ""), run.BASE_FOLDER, "*").as_posix()
        snapshot_download(str(name), allow_patterns=pattern, **options)
    return Path(config).parent
