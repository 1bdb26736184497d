"""Lists in messages, which stay short however long the file is."""

from collections.abc import Sequence

MAX_NAME_LENGTH = 60


def listing(names: Sequence[str], limit: int = 20) -> str:
    shown = ", ".join(
        name if len(name) <= MAX_NAME_LENGTH else f"{name[:MAX_NAME_LENGTH]}..." for name in names[:limit]
    )
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
