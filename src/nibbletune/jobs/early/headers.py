"""Mistakes in a data file's header and first row.

What is a mistake depends on the task, and that on the model, which only transformers can judge in
full. So a fault is raised here only if the job is sure to meet it, and is otherwise left to it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nibbletune.data.columns import Columns, NoSuchColumns
from nibbletune.data.feedback import Pairs, begins_well, pair_columns
from nibbletune.data.media import SUFFIXES, is_named_as
from nibbletune.data.ratings import BadAnswer
from nibbletune.data.records import Records
from nibbletune.data.sources import needs_datasets
from nibbletune.data.task_columns import BY_TASK, suits_no_task
from nibbletune.errors import NibbletuneError, muted
from nibbletune.formats import file_names, run
from nibbletune.formats.prompting import TOKENIZER_KEY, Prompting
from nibbletune.hf.gguf_names import is_gguf

_WRITES, _CLASSIFIES = "causal-lm", "classify"
_ON_ANY_MODEL = (_CLASSIFIES, "regress", "tag", "embed")
_MEDIA_FILES = ("preprocessor_config.json", "processor_config.json", file_names.PIPELINE_INDEX)


class _Unsure(Exception):
    pass


@dataclass(frozen=True)
class Headers:
    model: str
    given: Columns
    encoding: str | None
    _faults: dict[tuple[Path, str], NibbletuneError | None] = field(default_factory=dict)

    def require_readable(self, data: Sequence[Path]) -> None:
        """Raises the faults that every task meets alike, such as a file that is not there."""
        tasks = [task for task in BY_TASK if self._takes_the_names(task)]
        for path in data:
            if path.is_file() and any(is_named_as(path, kind) for kind in SUFFIXES):
                continue  # only the job knows whether the model takes it
            first = self._fault(path, tasks[0])
            is_general = first and not isinstance(first, NoSuchColumns)
            if first and is_general and all(str(self._fault(path, t)) == str(first) for t in tasks):
                raise first

    def check(
        self,
        data: Sequence[Path],
        task: str | None,
        held_out: Sequence[Path] = (),
        *,
        training: bool = False,
    ) -> None:
        if task and task.lower() not in BY_TASK:
            return
        self.require_readable(data)
        try:
            fault = self._sure_fault(data, task and task.lower(), held_out, training=training)
        except _Unsure:
            return
        if fault:
            raise fault

    def _sure_fault(
        self, data: Sequence[Path], named: str | None, held_out: Sequence[Path], *, training: bool
    ) -> NibbletuneError | None:
        trained, taught = self._run()
        task = trained or named
        for likely in [task] if task else (_WRITES, *_ON_ANY_MODEL):
            if not self._first_fault([*data, *held_out], likely):
                return None
        if self._may_take_media():
            raise _Unsure
        if not self.given.predicting and self._gives_feedback(data[0]):
            raise _Unsure
        taught = taught or self._copied_prompting()
        if taught.legacy or named not in (None, task):
            raise _Unsure
        if taught.columns:  # they are tried first, and the usual ones second
            if not trained or training or self.given.named or len(data) > 1:
                raise _Unsure
            remembering = Headers(self.model, self.given.renamed(taught.columns), self.encoding)
            return remembering._fault(data[0], trained)
        task = task or self._task_for(data[0])
        if not task:
            return suits_no_task(self.model, self._fault(data[0], _CLASSIFIES))
        # The other tasks read held-out data by the columns that they found in training.
        return self._first_fault([*data, *(held_out if task == _WRITES else ())], task)

    def _may_take_media(self) -> bool:
        if Path(self.model, file_names.ADAPTER_CONFIG).exists():
            record = run.read_record(Path(self.model))
            base = record and record.base.locate(Path(self.model))
            return not base or Headers(base, self.given, None)._may_take_media()
        return not is_gguf(self.model) and any(map(self._file, _MEDIA_FILES))

    def _gives_feedback(self, path: Path) -> bool:
        """Whether its rows may imply another objective."""
        given = self.given
        if given.label or given.pair or given.text or needs_datasets(path):
            return False
        if isinstance(self._fault(path, _WRITES), BadAnswer):
            return True
        return not given.completion and begins_well(
            Pairs(path, pair_columns(given), encoding=self.encoding)
        )

    def _task_for(self, path: Path) -> str | None:
        """As `choose_task` will find it. None for a bare encoder and data that suits no task."""
        config = self._json("config.json")
        architecture = str((config.get("architectures") or [""])[0])
        writes = architecture.endswith(("ForCausalLM", "LMHeadModel"))
        is_known = writes or architecture.endswith("ForMaskedLM")
        if not is_known or config.get("is_encoder_decoder") or config.get("is_decoder"):
            raise _Unsure
        if self._file(file_names.SENTENCE_MODULES) or self._file(file_names.ADAPTER_CONFIG):
            raise _Unsure
        is_asked = writes and self._takes_the_names(_WRITES)
        if is_asked and not isinstance(self._fault(path, _WRITES), NoSuchColumns):
            return _WRITES
        if not all(isinstance(self._fault(path, task), NoSuchColumns) for task in _ON_ANY_MODEL):
            raise _Unsure
        return _CLASSIFIES if self.given.label else _WRITES if writes else None

    def _takes_the_names(self, task: str) -> bool:
        try:
            BY_TASK[task](self.given)
        except NibbletuneError:
            return False
        return True

    def _first_fault(self, data: Sequence[Path], task: str) -> NibbletuneError | None:
        return next(filter(None, (self._fault(path, task) for path in data)), None)

    def _fault(self, path: Path, task: str) -> NibbletuneError | None:
        if (path, task) not in self._faults:
            self._faults[path, task] = None
            try:
                columns = BY_TASK[task](self.given)
                with muted():  # the job will make the notes
                    if not needs_datasets(path):
                        next(iter(Records(path, columns, encoding=self.encoding)), None)
            except NibbletuneError as error:
                self._faults[path, task] = error
        return self._faults[path, task]

    def _run(self) -> tuple[str | None, Prompting | None]:
        """The task of a run in a folder, and how it was taught."""
        if not Path(self.model, file_names.ADAPTER_CONFIG).exists():
            return None, None
        record = run.read_record(Path(self.model))
        task = record and (record.settings or {}).get("task")
        if not (record and record.prompting and task in BY_TASK):
            raise _Unsure
        if (record.settings or {}).get("objective"):  # it may read rows in its own way
            raise _Unsure
        return str(task), record.prompting

    def _copied_prompting(self) -> Prompting:
        if self._file(run.RECORD_FILE):  # of a run on the Hub
            raise _Unsure
        try:
            return Prompting.model_validate(
                self._json("tokenizer_config.json").get(TOKENIZER_KEY, {})
            )
        except ValueError:
            raise _Unsure from None

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(file.read_bytes())) if (file := self._file(name)) else {}
        except (OSError, ValueError, TypeError):
            raise _Unsure from None

    def _file(self, name: str) -> Path | None:
        if is_gguf(self.model):
            raise _Unsure
        if Path(self.model).is_dir():
            return path if (path := Path(self.model, name)).is_file() else None
        from nibbletune.hf.downloads import file_of  # slow to import

        try:
            return file_of(self.model, name)
        except Exception:  # the job will explain it
            raise _Unsure from None
