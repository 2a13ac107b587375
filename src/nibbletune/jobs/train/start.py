"""Where the processes of a run start from: they must all begin at the same place."""

from typing import Any

from nibbletune.errors import NibbletuneError
from nibbletune.formats.run import Progress
from nibbletune.processes import Processes
from nibbletune.settings import TrainConfig
from nibbletune.training import resuming


def agreed_start(
    config: TrainConfig, settings: dict[str, Any], new: Progress, processes: Processes
) -> resuming.Start:
    digests = [each.digest for each in (*new.data, *new.eval_data)]
    jobs = processes.gathered([digests, resuming.settings_that_matter(settings)])
    if any(job != jobs[0] for job in jobs):
        raise NibbletuneError("The processes differ in their data or settings. Give each the same.")
    start = resuming.find_start(config, settings, new) if processes.is_main else resuming.Start(new)
    inside = start.checkpoint and start.checkpoint.relative_to(config.out).as_posix()
    progress, inside = processes.from_main([start.progress.model_dump_json(), inside])
    if processes.is_main:
        return start
    if inside and not (config.out / inside).exists():
        raise NibbletuneError(f"To resume, every machine needs {config.out / inside}. Copy it.")
    return resuming.Start(Progress.model_validate_json(progress), inside and config.out / inside)
