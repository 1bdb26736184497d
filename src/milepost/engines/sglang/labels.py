"""What a fleet calls its weights on its servers. SGLang repeats the label with every token that it draws."""

import hashlib
import secrets
from collections.abc import Mapping

import torch
from torch import Tensor

_MARK = "milepost-"
_SAMPLED_VALUES = 1024


class Labels:
    """No other fleet has the same, so a server that was restarted, or taken by another run, shows it."""

    def __init__(self, lineage: str) -> None:
        self._family = f"{_MARK}{lineage}-"
        self._prefix = f"{self._family}{secrets.token_hex(4)}-"
        self._adopted: set[str] = set()
        self.pending = f"{self._prefix}pending"
        """For a server whose first update has begun."""
        self.probe = f"{self._prefix}probe"
        """For an adapter that a server is tried with."""

    def of(self, version: int) -> str:
        return f"{self._prefix}{version}"

    def adopt(self, label: str) -> None:
        """As a name for version 0, in a fleet that never changes its servers."""
        self._adopted.add(label)

    def version_of(self, label: str) -> int | None:
        if label in self._adopted:
            return 0
        number = label.removeprefix(self._prefix)
        return int(number) if number != label and number.isdecimal() else None

    def is_anothers(self, label: str) -> bool:
        """Whether another run gave it, or another fleet of this one."""
        return is_label(label) and not label.startswith(self._prefix)

    def is_kin(self, label: str) -> bool:
        """Whether a run gave it that started from the same model."""
        return label.startswith(self._family)


def is_label(name: str) -> bool:
    """Of any run."""
    return name.startswith(_MARK)


def lineage_of(weights: Mapping[str, Tensor], dtype: torch.dtype) -> str:
    """Tells starting models apart, by the first values of every tensor."""
    digest = hashlib.blake2b(str(dtype).encode(), digest_size=8)
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten()[:_SAMPLED_VALUES].float().numpy().tobytes())
    return digest.hexdigest()
