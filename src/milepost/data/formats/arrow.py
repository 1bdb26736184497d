"""Parquet and Arrow files."""

import base64
import datetime
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from milepost.data.formats.json_text import DECODER
from milepost.data.limits import check_size
from milepost.data.row import Row
from milepost.errors import InputError

BATCH_ROWS = 1024


def arrow_rows(files: list[Path]) -> Iterator[Row]:
    count = size = 0
    for file in files:
        try:
            for batch in _batches(file):
                batch.validate(full=True)  # Or a damaged offset would read other memory, or crash.
                size += batch.nbytes
                check_size(size=size, rows=count + batch.num_rows)  # Nulls take no bytes.
                kinds = {field.name: field.type for field in batch.schema}
                for cells in batch.to_pylist():
                    count += 1
                    yield Row(f"row {count}", {key: _plain(cell, kinds[key]) for key, cell in cells.items()})
        except InputError:
            raise
        except Exception as error:  # Damage raises all kinds. A wrong length, say, is a MemoryError.
            reason = str(error) or type(error).__name__
            raise InputError(
                f"cannot read {file.name} from row {count + 1} on ({reason}). Download or export it again."
            ) from None


def _batches(file: Path) -> Iterator[Any]:
    with file.open("rb") as source:
        signature = source.read(4)
        source.seek(0)
        if signature == b"PAR1":
            parquet = pq.ParquetFile(source, page_checksum_verification=True)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            check_size(size=sum(group.total_byte_size for group in groups), rows=parquet.metadata.num_rows)
            yield from parquet.iter_batches(BATCH_ROWS, use_threads=False)
        elif signature == b"ARRO":
            reader = pa.ipc.open_file(source)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(source)


def _plain(value: Any, kind: Any) -> Any:
    """The value as a JSON file would hold it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(kind, pa.BaseExtensionType):
        is_json = kind.extension_name == "arrow.json"
        return DECODER.decode(value) if is_json else _plain(value, kind.storage_type)
    if isinstance(value, dict):
        # A struct has the fields of all rows together, with nulls for those that this row never had.
        return {key: _plain(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        if pa.types.is_map(kind):
            return {str(key): _plain(item, kind.item_type) for key, item in value}
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, float) and pa.types.is_float32(kind):
        return float(str(np.float32(value)))  # 0.1, where widening gives 0.10000000149.
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return str(value)
