"""Where a run starts: at a checkpoint, at the beginning, or nowhere, because it is done."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from nibbletune.errors import NibbletuneError, log
from nibbletune.formats import checkpoints, output, peft, run
from nibbletune.objectives.rewards import is_code
from nibbletune.settings import DEFAULT_BATCH_SIZE, TrainConfig, flag_for, parsed_targets

# These do not change the result, or are compared by what they name.
_FREE = {"save_every", "save_minutes", "keep_checkpoints", "device", "max_memory", "shard"}
_FREE |= {"saves_per_epoch", "samples", "report_to", "push_to_hub", "encoding", "export_format"}
_FREE |= {"time"}
_FREE |= {"model", "data", "eval_data", "calibration"}  # the checkpoint holds calibration's result
LEFT_TO_AUTO = "left to --auto"  # in place of a setting that is yet to be chosen


@dataclass(frozen=True)
class Start:
    progress: run.Progress
    checkpoint: Path | None = None


def require_permission(config: TrainConfig) -> None:
    if not (config.overwrite or config.resume):
        stored, finished = checkpoints.stored_in(config.out), _finished_run(config.out)
        if stored and stored[0].attempt > _attempt_of(finished):
            output.require_no_checkpoint(config.out)
        output.require_no_result(config.out)


def record_to_resume(config: TrainConfig) -> run.RunRecord | None:
    """The newest in --out. Its rows must be laid out again as they were then."""
    folders = [*(each.folder for each in checkpoints.stored_in(config.out)), config.out]
    for folder in folders if config.resume else ():
        with suppress(NibbletuneError):
            if (record := run.read_record(folder)) and record.progress:
                return record
    return None


def find_start(config: TrainConfig, settings: dict[str, Any], new: run.Progress) -> Start:
    """`new` is the progress of this run, were it to begin."""
    stored, finished = checkpoints.stored_in(config.out), _finished_run(config.out)
    holds_result = output.holds_result(config.out)
    if config.resume:
        refusals = []
        for record, folder in _resumable(stored, finished, config.out):
            assert record.progress
            changes = list(_changes(record, settings, new))
            if changes:
                refusals.append(changes)
                continue
            if record.progress.finished:
                return Start(record.progress)
            if _is_damaged_result_of(record, config.out):
                log.warning(
                    f"The result in {config.out} is damaged; it is made again from {folder}."
                )
            elif record.progress.attempt == 1 and holds_result and not config.overwrite:
                raise NibbletuneError(
                    f"{config.out} holds a result that is damaged or is not this run's. To replace "
                    f"it and go on from {folder}, pass --resume --overwrite."
                )
            if record.progress.machine != new.machine:
                log.warning(
                    f"This run began on {record.progress.machine} and goes on with {new.machine}, "
                    "so it will differ from an unbroken one by rounding."
                )
            return Start(record.progress, folder)
        if refusals and not config.overwrite:
            raise NibbletuneError(
                f"Cannot resume {config.out}: {'; '.join(refusals[0])}. "
                "Put that back, choose another --out, or start again with --overwrite."
            )
        if not config.overwrite:
            if not finished and _finished_record(config.out):
                raise NibbletuneError(
                    f"The result in {config.out} is damaged, and it has no whole checkpoint. "
                    "Copy it again, or train again with --overwrite."
                )
            output.require_no_result(config.out)
            if stored:
                raise NibbletuneError(
                    f"Every checkpoint of {config.out} is damaged. Copy them again, or start "
                    "again with --overwrite."
                )
        why = f" ({'; '.join(refusals[0])})" if refusals else ""
        log.warning(
            f"{config.out} has no checkpoint of this run{why}; starting from the beginning."
        )
    earlier = max(_attempt_of(finished), holds_result, *(each.attempt for each in stored), 0)
    return Start(new.model_copy(update={"attempt": earlier + 1}))


def _finished_record(folder: Path) -> run.RunRecord | None:
    with suppress(NibbletuneError):
        record = run.read_record(folder)
        return record if record and record.progress and record.progress.finished else None
    return None


def _finished_run(folder: Path) -> run.RunRecord | None:
    """Only if its adapter is whole."""
    with suppress(NibbletuneError, OSError):
        if record := _finished_record(folder):
            peft.read_config(folder)
            peft.read_tensors(folder)
            return record
    return None


def _is_damaged_result_of(checkpoint: run.RunRecord, folder: Path) -> bool:
    result = _finished_record(folder)
    if not (result and result.progress and checkpoint.progress) or _finished_run(folder):
        return False
    same_attempt = result.progress.attempt == checkpoint.progress.attempt
    return same_attempt and not any(
        _changes(result, checkpoint.settings or {}, checkpoint.progress)
    )


def _attempt_of(record: run.RunRecord | None) -> int:
    return record.progress.attempt if record and record.progress else 0


def _resumable(
    stored: list[checkpoints.Checkpoint], finished: run.RunRecord | None, folder: Path
) -> Iterator[tuple[run.RunRecord, Path]]:
    """The furthest whole state of each attempt, the latest attempt first."""
    later = [each for each in stored if each.attempt > _attempt_of(finished)]
    for _, attempt in groupby(later, key=lambda each: each.attempt):
        for checkpoint in attempt:
            if checkpoint.is_whole() and (record := run.read_record(checkpoint.folder)):
                yield record, checkpoint.folder
                break
            log.warning(f"{checkpoint.folder} is damaged or cut short, and is passed over.")
    if finished:
        yield finished, folder


def _changes(record: run.RunRecord, settings: dict[str, Any], new: run.Progress) -> Iterator[str]:
    old, before = record.progress, record.settings or {}
    assert old
    changed = {}
    if old.model != new.model and before["model"] != settings["model"]:
        changed["model"] = (old.model, new.model)
    if "matmul" not in before and settings.get("matmul") == "float":  # as it was then, always
        before = before | {"matmul": "float"}
    if old.auto:
        settings = settings | {name: before[name] for name in _settled(old.auto, before, settings)}
    before = settings_that_matter(before)
    for name, value in settings_that_matter(settings).items():
        if before[name] != value:
            changed[name] = (before[name], value)
    for name, values in changed.items():
        was, now = ("not set" if value is None else value for value in values)
        yield f"{flag_for(name)} was {was}, and is now {now}"
    if not changed:  # or the tokens would differ for that reason alone
        yield from _data_changes("--data", old.data, new.data)
        yield from _data_changes("--eval-data", old.eval_data, new.eval_data)


def _settled(auto: run.AutoRecord, before: dict[str, Any], settings: dict[str, Any]) -> set[str]:
    """What is left to --auto now, as it was then; and the length of a run that --time cut short."""
    left = {name for name, value in settings.items() if value == LEFT_TO_AUTO}
    were_left = {name for name in left if name in auto.chosen or before[name] is None}
    were_left |= left & {"epochs"} if before["epochs"] == 1 else set()  # which is never chosen
    return were_left | ({"max_steps"} if auto.ended == "time" else set())


def settings_that_matter(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in _in_effect(settings).items() if name not in _FREE}


def _in_effect(settings: dict[str, Any]) -> dict[str, Any]:
    """A default is the same spelt out, and a setting that a later release added has its default."""
    fields = TrainConfig.model_fields.items()
    full = {name: field.default for name, field in fields if not field.is_required()} | settings
    return full | {
        "quant": full["quant"] or "nf4",
        "alpha": full["alpha"] or 2.0 * full["rank"],
        "batch_size": full["batch_size"] or (None if full["batch_tokens"] else DEFAULT_BATCH_SIZE),
        "targets": parsed_targets(full["targets"]),
        "template": full["template"] and Path(full["template"]).name,  # the tokens tell the rest
        "objective": full["objective"] or "supervised",
        # Code cannot be compared, and mending it is the way to go on after it has failed.
        "reward": full["reward"] and ["code" if is_code(each) else each for each in full["reward"]],
    }


def _data_changes(flag: str, old: list[run.DataRecord], new: list[run.DataRecord]) -> Iterator[str]:
    if len(old) != len(new):
        was, now = (", ".join(each.name for each in data) or "not set" for data in (old, new))
        yield f"{flag} was {was}, and is now {now}"
        return
    for before, after in zip(old, new, strict=True):
        if before.digest != after.digest:
            counts = f" ({before.examples:,} examples, now {after.examples:,})"
            counts *= before.examples != after.examples
            what = "has changed" if before.name == after.name else f"differs from {before.name}"
            yield f"{flag} {after.name} {what}{counts}"
