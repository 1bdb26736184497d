"""A trainer's snapshot as a folder that others load: a Hugging Face model, or a PEFT adapter."""

from collections.abc import Collection
from pathlib import Path

from safetensors.torch import load
from torch import Tensor

from milepost.models import Pretrained
from milepost.models.lora.layers import Adapter
from milepost.models.lora.peft import write_adapter
from milepost.trainers import Snapshot


def write_model(
    base: Pretrained, adapter: Adapter | None, stop_tokens: Collection[int], weights: Snapshot, folder: Path
) -> dict[Path, str]:
    """Returns the hashes of its large files."""
    base.write_description(stop_tokens, None if adapter else weights.dtype, folder)
    hashes = weights.write(folder)
    if adapter:  # Ranks write their shares as a model's, and PEFT takes one file.
        factors: dict[str, Tensor] = {}
        for file in [file for file in hashes if file.parent == folder]:
            factors |= load(file.read_bytes())
            file.unlink()
            del hashes[file]
        (folder / "model.safetensors.index.json").unlink(missing_ok=True)
        write_adapter(factors, adapter, base.name, folder)
    return hashes
