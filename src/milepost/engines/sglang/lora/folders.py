"""In a server's mirror: each adapter as a folder that SGLang reads. Only the latest is kept."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from milepost.engines.sglang.lora.layout import AdapterLayout
from milepost.engines.sglang.lora.trial import probe_factors
from milepost.models.lora.peft import read_adapter
from milepost.runtime.messages import remote
from milepost.weights import TransportError
from milepost.weights.delta import Mirror


@remote
def from_delta(mirror: Mirror, layout: AdapterLayout, name: str, folder: Path, version: int) -> Path:
    mirror.advance(folder, version)
    return _write_version(mirror, layout, name, dict(mirror.weights()))


@remote
def from_snapshot(mirror: Mirror, layout: AdapterLayout, name: str, folder: Path) -> Path:
    try:
        factors = read_adapter(folder)
    except (OSError, SafetensorError) as error:
        raise TransportError(f"{folder} holds no adapter that can be read: {error}") from error
    return _write_version(mirror, layout, name, factors)


@remote
def as_probe(mirror: Mirror, layout: AdapterLayout, name: str, matrices: Sequence[str]) -> Path:
    return _write(mirror, layout, name, probe_factors(layout, matrices))


def _write_version(mirror: Mirror, layout: AdapterLayout, name: str, factors: Mapping[str, Tensor]) -> Path:
    """SGLang would take a missing factor for zeros, and end at one of another shape."""
    wanted = {pair for matrix in layout.trained for pair in layout.factor_shapes(matrix).items()}
    if odd := wanted ^ {(factor, tuple(tensor.shape)) for factor, tensor in factors.items()}:
        raise TransportError(f"the adapter's {min(odd)[0]} is missing, unknown or of another shape")
    return _write(mirror, layout, name, factors)


def _write(mirror: Mirror, layout: AdapterLayout, name: str, factors: Mapping[str, Tensor]) -> Path:
    """SGLang reads an unloaded adapter again if a request names it, so no path is ever another name's."""
    folder = mirror.scratch / "adapters" / name
    shutil.rmtree(folder.parent, ignore_errors=True)
    try:
        folder.mkdir(parents=True)
        layout.write(factors, folder)
    except OSError as error:
        raise TransportError(
            f"the engine cannot keep an adapter in {folder}: {error}. Set TMPDIR to a folder with room."
        ) from error
    return folder
