import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture
def write(tmp_path):
    """Write text or bytes as they are."""

    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def save(tmp_path):
    """Save rows in a format, as its usual writer does. "arrow" is the folder of save_to_disk."""

    def save(rows, format="jsonl", name="rows"):
        path = tmp_path / f"{name}.{format}"
        if format == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif format == "json":
            path.write_text(json.dumps(rows, indent=2))
        elif format == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif format == "arrow":
            path = tmp_path / name
            save_to_disk(pa.Table.from_pylist(rows), path)
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, rows[0], delimiter={"csv": ",", "tsv": "\t"}[format])
                writer.writeheader()
                writer.writerows(rows)
        return path

    return save


def save_to_disk(table, folder):
    folder.mkdir(parents=True)
    names = [f"data-{shard:05}-of-{len(table):05}.arrow" for shard in range(len(table))]
    for shard, name in enumerate(names):
        with pa.ipc.new_stream(folder / name, table.schema) as writer:
            writer.write_table(table.slice(shard, 1))
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
