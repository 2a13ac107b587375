"""Parquet files, and the data sets of the `datasets` library."""

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nibbletune.data.columns import RATINGS, Columns, key_of
from nibbletune.data.readers import RECORD_LIMIT, Row, Rows, characters, too_large
from nibbletune.errors import NibbletuneError

_ROWS_AT_ONCE, _MEDIA_ROWS_AT_ONCE = 128, 8


def parquet_rows(path: Path, columns: Columns) -> Rows:
    import pyarrow
    from pyarrow import parquet

    try:
        # Buffered, or a whole row group would be read at once.
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            wanted = _wanted(str(path), names, columns)
            batches = file.iter_batches(_at_once(columns), columns=wanted, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = stored.get("info", {}).get("features", {})
            classes = _class_names(features)
            yield from _numbered(str(path), rows, names, classes)
    except (pyarrow.ArrowException, OSError) as error:
        raise NibbletuneError(
            f"{path} is damaged, cut short or not Parquet ({error}). Copy or export it again."
        ) from None


def dataset_rows(dataset: Any, name: str, columns: Columns) -> Rows:
    names, features = dataset.column_names or [], dataset.features
    if names:  # a stream may not know them. Decoding an unused image column would be slow.
        dataset = dataset.select_columns(_wanted(name, names, columns))
    classes = _class_names(features.to_dict() if features else {})
    for column, kind in (dataset.features or {}).items():
        if (stored := _undecoded(kind)) != kind:
            dataset = dataset.cast_column(column, stored)

    rows = (
        dict(zip(batch, values, strict=True))
        for batch in dataset.with_format(None).iter(_at_once(columns))
        for values in zip(*batch.values(), strict=True)
    )
    yield from _numbered(name, rows, names, classes)


def _at_once(columns: Columns) -> int:
    return _MEDIA_ROWS_AT_ONCE if columns.media_names else _ROWS_AT_ONCE


def _undecoded(kind: Any) -> Any:
    """Images and sounds then come as their files, which we decode as any others."""
    if isinstance(kind, dict):
        return {key: _undecoded(inner) for key, inner in kind.items()}
    if hasattr(kind, "feature"):
        return replace(kind, feature=_undecoded(kind.feature))
    return replace(kind, decode=False) if type(kind).__name__ in ("Image", "Audio") else kind


def _class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Of each column that holds the number of a class, or a list of such numbers."""
    kinds = {
        key: kind[0] if isinstance(kind, list) else kind.get("feature", kind)
        for key, kind in features.items()
    }
    return {
        key: kind["names"]
        for key, kind in kinds.items()
        if isinstance(kind, dict) and isinstance(kind.get("names"), list)
    }


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if not isinstance(value, int):
        return value
    return names[value] if 0 <= value < len(names) else None


def _wanted(name: str, names: list[str], columns: Columns) -> list[str]:
    known = columns.known(list(map(key_of, names)))
    if not known:
        raise columns.complaint(names, f"{name}: ")
    return [name for name in names if columns.predicting or key_of(name) in (*known, *RATINGS)]


def _numbered(
    name: str, rows: Iterable[dict[str, Any]], names: list[str], classes: dict[str, Any]
) -> Rows:
    unread = dict.fromkeys(names)  # so that they are reported as unused
    for number, row in enumerate(rows, start=1):
        place = f"{name}, row {number}"
        if characters({k: v for k, v in row.items() if not _is_samples(v)}) > RECORD_LIMIT:
            raise too_large(place)
        for key in classes.keys() & row.keys():
            row[key] = _named(row[key], classes[key])
        yield place, Row(unread | {key: _as_written(value) for key, value in row.items()}, row)


def _is_samples(value: Any) -> bool:
    return isinstance(value, dict) and "sampling_rate" in value


def _as_written(value: Any) -> Any:
    """Undoes what one type for a whole column does: nulls for others' fields, and 42.0 for 42."""
    if _is_samples(value):
        return value
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_as_written, value))
    if not isinstance(value, float):
        return value
    if math.isnan(value):  # pandas' empty cell
        return None
    if abs(value) < 2**53 and value.is_integer():
        return int(value)
    from_float32 = abs(value) < 2**53 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if from_float32 else value
