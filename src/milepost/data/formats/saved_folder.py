"""The files of a folder that the datasets library wrote with save_to_disk."""

import json
from pathlib import Path

from milepost.data.limits import check_size
from milepost.data.listing import listing
from milepost.errors import InputError

INDEX = "state.json"


def shards(folder: Path) -> list[Path]:
    """The Arrow files, in the order of their rows."""
    index = folder / INDEX if (folder / INDEX).is_file() else _only_split(folder) / INDEX
    try:
        # The index decides, because map() leaves cache files of other rows in the same folder.
        files = [index.parent / shard["filename"] for shard in json.loads(index.read_bytes())["_data_files"]]
        size = sum(file.stat().st_size for file in files)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{INDEX} does not list the data files. Run save_to_disk again.") from None
    check_size(size=size)
    return files


def _only_split(folder: Path) -> Path:
    splits = sorted(index.parent for index in folder.glob(f"*/{INDEX}"))
    if len(splits) > 1:
        names = listing([split.name for split in splits])
        example = folder / "train" if folder / "train" in splits else splits[0]
        raise InputError(f"holds the splits {names}. Give the folder of one, such as {example}.")
    if not splits:
        contents = listing(sorted(entry.name for entry in folder.iterdir())) or "nothing"
        raise InputError(f"is a folder that save_to_disk did not write. Give one file; it holds {contents}.")
    return splits[0]
