"""CSV and TSV. Every cell stays text, so that "025" is not read as 25."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator, Set

from milepost.data.row import Row, fold
from milepost.errors import InputError

SEPARATORS = ",\t;|"
MAX_ROWS_ABOVE_HEADER = 20
MAX_HEAD_CHARACTERS = 2**18
MAX_CELL_CHARACTERS = 2**31 - 1
QUOTING = (
    "Put quotes around each cell that holds a separator, a line break or a quote, and double its quotes."
)


def delimited_rows(text: str, header_names: Set[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)  # The default is shorter than a long prompt.
    separator, header_number = _find_header(text[:MAX_HEAD_CHARACTERS], header_names)
    records = ((number, cells) for number, cells in _records(text, separator) if number >= header_number)
    _, header = next(records, (0, []))
    names = _column_names(header)
    for number, cells in records:
        if cells == header:  # Joined files repeat it.
            continue
        if not len(names) <= len(cells) <= len(header) or any(cells[len(names) :]):
            raise InputError(
                f"row {number}: the header has {len(names)} columns, but this row, "
                f"which starts {cells[0][:30]!r}, has {len(cells)}. {QUOTING}"
            )
        yield Row(f"row {number}", dict(zip(names, cells, strict=False)))


def _find_header(head: str, header_names: Set[str]) -> tuple[str, int]:
    """The separator and the header's row number."""
    tables = {}
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        rows = itertools.islice(reader, MAX_ROWS_ABOVE_HEADER + 1)
        tables[separator] = [[fold(cell) for cell in cells if cell.strip()] for cells in rows]

    headers = []
    for separator, table in tables.items():
        for above, names in enumerate(table):
            # Titles are narrower than the header. A row below one as wide is data, whatever it says.
            if not header_names.isdisjoint(names) and all(len(title) < len(names) for title in table[:above]):
                headers.append((separator, above + 1))
    if headers:
        return min(headers, key=lambda header: header[1])
    return max(tables, key=lambda separator: len(next(filter(None, tables[separator]), []))), 1


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, numbered as a spreadsheet numbers them."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            if any(cell.strip() for cell in cells):
                # Around one line, spaces are padding. Around several they may be indentation.
                yield number, [cell if "\n" in cell else cell.strip() for cell in cells]
    except csv.Error:
        raise InputError(
            f"row {number + 1}: a cell opens with a quote but does not end with one. {QUOTING}"
        ) from None


def _column_names(header: list[str]) -> list[str]:
    width = max((position for position, name in enumerate(header, start=1) if name), default=0)
    names = [fold(name) or f"column_{position}" for position, name in enumerate(header[:width], start=1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"the header has {count} columns named {name[:60]!r}. Give each its own name.")
    return names
