"""A model's files but for its weights, from which its trained successor's are written."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from milepost.models.files import CONFIG, ModelFiles
from milepost.models.quantisation.checkpoints import SECTION

GENERATION = "generation_config.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_DTYPE_KEYS = frozenset(["dtype", "torch_dtype"])
_COPIED_FILES = (
    "tokenizer*",
    "tekken.json",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    *PROCESSOR_FILES,
)


class Description:
    """Held in memory, so that an export does not depend on what the folder holds weeks from now."""

    def __init__(self, files: ModelFiles) -> None:
        """Of a hub model, it takes what has been downloaded. None of it is run."""
        self._config, self._generation = files.read_json(CONFIG), files.read_json(GENERATION)
        self._config.pop(SECTION, None)  # Its weights were unpacked.
        has_code = "auto_map" in self._config or "auto_map" in files.read_json("tokenizer_config.json")
        patterns = [*_COPIED_FILES, *["*.py"] * has_code]
        paths = [path for pattern in patterns for path in files.folder.glob(pattern) if path.is_file()]
        self._copies = {path.relative_to(files.folder): path.read_bytes() for path in paths}

    def write(
        self,
        stop_tokens: Collection[int],
        dtype: torch.dtype | None,
        folder: Path,
        packing: Mapping[str, Any] | None = None,
    ) -> None:
        """As they were, so that whatever read the one model reads its successor.

        `save_pretrained` would rename keys, and transformers 4 would then silently use another RoPE.
        An adapter has no `dtype` and gets no config, with which its folder would pass for a model's.
        """
        if dtype:
            name = str(dtype).removeprefix("torch.")
            config = self._config if self._config.keys() & _DTYPE_KEYS else self._config | {"dtype": name}
            config = _with_dtype(config, name) | ({SECTION: packing} if packing else {})
            (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        generation = {key: value for key, value in self._generation.items() if key != "_from_model_config"}
        listed = as_list(generation.get("eos_token_id"))
        if unlisted := sorted(set(stop_tokens) - set(listed)):
            generation["eos_token_id"] = listed + unlisted

        (folder / GENERATION).write_text(json.dumps(generation, indent=2) + "\n")
        for path, data in self._copies.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(data)


def _with_dtype(config: dict[str, Any], name: str) -> dict[str, Any]:
    """In its parts too. Loaded in an old text config's dtype, the training could be rounded away."""
    parts = {
        key: _with_dtype(part, name)
        for key, part in config.items()
        if key.endswith("_config") and isinstance(part, dict)
    }
    return config | parts | dict.fromkeys(config.keys() & _DTYPE_KEYS, name)


def as_list(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or [])
