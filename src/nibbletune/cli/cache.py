from typing import Annotated

from typer import Option

from nibbletune.cli import shared


def command(
    clear: Annotated[bool, Option("--clear", help="Remove them all.")] = False,
    as_json: shared.Json = False,
) -> None:
    """List the quantized models that are kept to load faster.

    NIBBLETUNE_CACHE names another folder. NIBBLETUNE_CACHE_SIZE sets the limit; 0 turns it off.
    """
    from nibbletune.jobs.cache import cache

    result = cache(clear=clear)
    lines = [
        f"{each.bytes / 1e6:8,.0f} MB  {each.last_used}  {each.quant or '':4}  "
        f"{each.model or '(damaged)'}"
        for each in result.models
    ]
    total = f"{sum(each.bytes for each in result.models) / 1e6:,.0f} MB"
    if clear:
        lines.append(f"Removed {total} from {result.folder}.")
    elif result.limit:
        lines.append(f"{result.folder} holds {total} of at most {result.limit / 1e6:,.0f} MB.")
    else:
        lines.append(f"{result.folder} holds {total}, and the cache is switched off.")
    shared.report(result, "\n".join(lines), as_json=as_json)
