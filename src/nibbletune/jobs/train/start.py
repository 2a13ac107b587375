"""Where the processes of a run start from: they must all begin at the same place."""

from typing import Any

from nibbletune.errors import NibbletuneError
from nibbletune.formats import checkpoints
from nibbletune.formats.run import Progress, RunRecord
from nibbletune.jobs.train.checkpoint_copy import at_hand
from nibbletune.models.provenance import base_of
from nibbletune.processes import Processes
from nibbletune.settings import TrainConfig, flag_for
from nibbletune.team.folders import within
from nibbletune.training import resuming


def agreed_record(config: TrainConfig, processes: Processes) -> RunRecord | None:
    """That of the run to resume, which only the main process's machine is sure to have."""
    record = resuming.record_to_resume(config) if processes.is_main else None
    if processes.world_size == 1:
        return record
    holders = processes.gathered(config.resume and bool(checkpoints.stored_in(config.out)))
    text = processes.from_main(record and record.model_dump_json())
    if not (text or holders[0] or config.overwrite) and any(holders):
        raise NibbletuneError(
            f"The checkpoints are on the machine of process {holders.index(True)}, and only "
            "process 0 resumes from its own. Give that machine --node-rank 0."
        )
    return RunRecord.model_validate_json(text) if text else None


def agreed_start(
    config: TrainConfig, settings: dict[str, Any], new: Progress, processes: Processes
) -> resuming.Start:
    job = resuming.settings_that_matter(settings)
    job["teacher"] = bool(job["teacher"])  # its path is each machine's own
    job["data"], job["eval_data"] = ([e.digest for e in data] for data in (new.data, new.eval_data))
    _require_same(processes.gathered(job))
    start = resuming.find_start(config, settings, new) if processes.is_main else resuming.Start(new)
    if processes.world_size == 1:
        return start
    inside = start.checkpoint and start.checkpoint.relative_to(config.out).as_posix()
    progress, inside = processes.from_main([start.progress.model_dump_json(), inside])
    checkpoint = at_hand(within(config.out, inside), config, processes) if inside else None
    if processes.is_main:
        return start
    return resuming.Start(Progress.model_validate_json(progress), checkpoint)


def require_same_model(model: Any, processes: Processes) -> None:
    """Each machine has its own copy, perhaps at another path, so the weights must tell."""
    if processes.world_size == 1:
        return
    base = base_of(model)
    (first, wanted), *others = processes.gathered([base.source, base.fingerprint])
    for rank, (source, found) in enumerate(others, start=1):
        if wanted and found and found != wanted:
            raise NibbletuneError(
                f"The model of process {rank} ({source}) has other weights than that of process 0 "
                f"({first}). Give each machine the same model."
            )


def _require_same(jobs: list[dict[str, Any]]) -> None:
    for rank, job in enumerate(jobs):
        if changed := [name for name in jobs[0] | job if job.get(name) != jobs[0].get(name)]:
            flags = ", ".join(map(flag_for, changed))
            raise NibbletuneError(
                f"The processes differ in their data or settings: process {rank} has another "
                f"{flags} than process 0. Give each the same."
            )
