"""Data sets on the Hub, named OWNER/NAME[:SUBSET][@SPLIT]."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from nibbletune.data.readers import Reading, Rows, arrow, delimited
from nibbletune.errors import NibbletuneError, some_of

NAME = re.compile(
    r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<subset>[^@]+))?"
    r"(?:@(?P<split>\w+)(?P<slice>\[[-\d%]*:[-\d%]*\])?)?"
)


def choose_split(name: str, splits: Collection[str], *, held_out: bool) -> str:
    """Never the training split for scoring, unless it is asked for."""
    usual = ("validation", "test") if held_out else ("train",)
    if chosen := next((split for split in usual if split in splits), None):
        return chosen
    raise NibbletuneError(
        f"{name} has no {' or '.join(usual)} split. Name one of its own: {some_of(splits)}."
    )


def rows(name: re.Match[str], reading: Reading, *, held_out: bool) -> Rows:
    import datasets

    from nibbletune.hf.hub import why_not_served  # slow to import

    try:
        builder: Any = datasets.load_dataset_builder(name["repo"], name["subset"])
        splits = list(map(str, builder.config.data_files or builder.info.splits))
        split = name["split"] or choose_split(name[0], splits, held_out=held_out)
        if split not in splits:
            raise NibbletuneError(f"{name['repo']} has no split {split}: {some_of(splits)}.")
        # datasets would read these through pandas, which turns "007" into 7 and "None" into null.
        tables = builder.config.data_files[split] if builder.name == "csv" else []
        if tables and name["slice"]:
            raise NibbletuneError(f"{name['repo']} is CSV, and is read only in whole splits.")
        files = datasets.DownloadManager().download_and_extract(list(tables))
        if not files:
            builder.download_and_prepare()
            dataset = builder.as_dataset(split + (name["slice"] or ""))
    except NibbletuneError:
        raise
    except Exception as error:  # datasets has no one class for what can go wrong
        if subsets := re.search(r"available configs: \[(.*)\]", str(error), re.DOTALL):
            listed = re.findall("'(.*?)'", subsets[1])
            raise NibbletuneError(
                f"{name['repo']} has {some_of(listed, 10)}. "
                f"Name one of its subsets, as in {name['repo']}:{listed[0]}."
            ) from None
        raise NibbletuneError(
            f"There is no data file or folder at {name[0]}, and it could not be loaded as a "
            f"Hub data set: {why_not_served(error)}"
        ) from error
    if not files:
        yield from arrow.dataset_rows(dataset, f"{name['repo']}@{split}", reading.columns)
        return
    declared = delimited.Declared()
    if not reading.legacy:
        declared = _declared(name["repo"], builder.config)
        reading = replace(reading, encoding=reading.encoding or builder.config.encoding)
    for file in datasets.DownloadManager().iter_files(files):  # an archive has become a folder
        yield from delimited.rows(Path(file), reading, declared)


def _declared(repo: str, config: Any) -> delimited.Declared:
    """A card holds arguments for pandas' read_csv. Those about types do not apply to text."""
    usual = type(config)()
    changed = {key for key, value in vars(usual).items() if getattr(config, key) != value}
    separator = config.sep.replace("\\t", "\t") if isinstance(config.sep, str) else ","
    header = config.header if config.names and config.header not in (None, "infer") else -1
    unfollowed = changed & {"comment", "dialect", "lineterminator", "nrows", "skipfooter"}
    unfollowed |= {"sep"} if len(separator) > 1 else set()
    counts = {"skiprows": config.skiprows or 0, "header": header}
    unfollowed |= {key for key, count in counts.items() if not isinstance(count, int)}
    if unfollowed:
        raise NibbletuneError(
            f"The card of {repo} sets {some_of(sorted(unfollowed))} for its CSV files, which "
            "nibbletune cannot follow. Load it with `datasets`, and save it as Parquet or JSONL."
        )
    shared = {"quotechar", "quoting", "escapechar", "doublequote", "skipinitialspace"}
    dialect = {key: getattr(config, key) for key in changed & shared}
    if config.names or separator != ",":
        dialect["delimiter"] = separator
    return delimited.Declared(dialect, config.names or (), sum(counts.values()) + 1)
