"""The files under `model.path`, from a folder or the hub."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from torch import Tensor

from milepost.errors import InputError

PIPELINE_INDEX = "model_index.json"


class Repository:
    def __init__(self, name: str, marker: str, weights: str) -> None:
        """It must hold the file `marker`. `weights` is the name of its weights, where they are one file."""
        self.name, self._marker, self._weights = name, marker, weights
        if Path(name, "final", marker).is_file() and not Path(name, marker).exists():
            raise self.refusal(f"it is a run's folder, whose model is {Path(name, 'final')}")
        if Path(name).is_file():
            raise self.refusal("it is a file; give the model's folder")
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise self.refusal("it is not a folder")
        self.folder = self._require(marker).parent
        """For a hub model, it holds what has been downloaded so far."""

    def weight_files(self) -> list[Path]:
        whole, listing = self._weights, f"{self._weights}.index.json"
        # An index at hand spares asking the hub for a file that is not there, which needs a network.
        sharded = (self.folder / listing).exists() and not (self.folder / whole).exists()
        index = self.read_json(listing) if sharded or not self._find(whole) else {}
        shards = sorted(set(index.get("weight_map", {}).values()))
        return [
            self._require(file) for file in [(Path(whole).parent / s).as_posix() for s in shards] or [whole]
        ]

    def _stored(self) -> Iterator[tuple[str, Tensor]]:
        for path in self.weight_files():
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 - not a mapping
                    yield name, file.get_tensor(name)

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self._find(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise self.refusal(f"its {file} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise self.refusal(f"its {file} is not a JSON object")
        return content

    def refusal(self, reason: str) -> InputError:
        return InputError(f"model.path: cannot use {self.name}: {reason.strip().rstrip('.')}.")

    def _require(self, file: str) -> Path:
        if path := self._find(file):
            return path
        raise self.refusal(f"it has no {file}; give a Hugging Face model with safetensors weights")

    def _find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except (OSError, ValueError, EntryNotFoundError) as error:
            if file != self._marker and self._is_absent(file, error):
                return None
            raise self.refusal(
                f"it is not a folder, and the hub did not supply its {file} ({type(error).__name__}). "
                "Check the name, the network and, for a gated model, `hf auth login`"
            ) from error

    def _is_absent(self, file: str, error: Exception) -> bool:
        """A failed connection must not pass for a missing file, which could lose the model's end tokens."""
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        return (
            any(response is not None and response.status_code == 404 for response in responses)
            or huggingface_hub.try_to_load_from_cache(self.name, file) is huggingface_hub._CACHED_NO_EXIST
            or huggingface_hub.is_offline_mode()
        )
