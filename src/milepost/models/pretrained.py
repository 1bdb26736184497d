"""A Hugging Face model, from a folder or the hub: reading it, and writing its trained successor."""

import copy
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from milepost.errors import InputError
from milepost.models.architecture import FAMILIES, read_architecture
from milepost.models.decoder import Decoder, NamedWeights

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_CONFIG, _GENERATION = "config.json", "generation_config.json"


class Pretrained:
    """Opening one reads all but the weights, so that an unsupported model is refused before they download."""

    def __init__(self, name: str) -> None:
        self.name = name
        family = self._read_json(_CONFIG, required=True).get("model_type")
        if family not in FAMILIES:
            raise self._refusal(f"its model_type is {family!r}; supported: {', '.join(FAMILIES)}")
        try:
            self._config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.architecture = read_architecture(self._config)
        except Exception as error:
            raise self._refusal(str(error)) from error
        self.tokenizer = self._open_tokenizer()
        self._generation = self._read_json(_GENERATION)
        # The end tokens are all that is taken from the checkpoint's generation settings.
        ends = (self._generation.get("eos_token_id"), self._config.eos_token_id, self.tokenizer.eos_token_id)
        self.stop_tokens = frozenset(token for end in ends for token in _as_list(end))

    def load_into(self, model: Decoder) -> None:
        try:
            model.load_weights(self._weights())
        except (ValueError, SafetensorError) as error:
            raise self._refusal(f"its weights are damaged or do not fit its config.json: {error}") from error

    def export(self, weights: NamedWeights, stop_tokens: Collection[int], folder: Path) -> None:
        """Writes a folder that plain transformers loads, and whose replies end where the run's did."""
        tensors = {name: weight.to("cpu", copy=True) for name, weight in weights}
        huggingface_hub.save_torch_state_dict(tensors, folder)
        config = copy.deepcopy(self._config)
        config.dtype = tensors[_EMBEDDING].dtype
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

        generation = {key: value for key, value in self._generation.items() if key != "_from_model_config"}
        listed = _as_list(generation.get("eos_token_id"))
        if unlisted := sorted(set(stop_tokens) - set(listed)):
            generation["eos_token_id"] = listed + unlisted
        (folder / _GENERATION).write_text(json.dumps(generation, indent=2) + "\n", encoding="utf-8")

    def _open_tokenizer(self) -> Any:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:
            raise self._refusal(f"its tokenizer is missing or does not load: {error}") from error
        # Without its files, transformers builds a tokenizer that holds the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise self._refusal("it has no tokenizer files; add tokenizer.json and tokenizer_config.json")
        return tokenizer

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        index = {} if self._find(_WEIGHTS) else self._read_json(_WEIGHT_INDEX).get("weight_map", {})
        shards = sorted(set(index.values())) or [_WEIGHTS]
        tied: dict[str, Tensor] = {}
        for path in [self._require(shard) for shard in shards]:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 - not a mapping
                    if self.architecture.tied_embeddings and name in (_EMBEDDING, _HEAD):
                        tied[name] = file.get_tensor(name)
                    elif not name.endswith("rotary_emb.inv_freq"):
                        yield name, file.get_tensor(name)
        if len(tied) == 2 and not torch.equal(*tied.values()):
            raise ValueError("the head differs from the embedding, so set tie_word_embeddings to false")
        if tied:
            yield _EMBEDDING, tied.popitem()[1]

    def _read_json(self, file: str, required: bool = False) -> dict[str, Any]:
        path = self._require(file) if required else self._find(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise self._refusal(f"its {file} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise self._refusal(f"its {file} is not a JSON object")
        return content

    def _require(self, file: str) -> Path:
        if path := self._find(file):
            return path
        raise self._refusal(f"it has no {file}; give a Hugging Face model with safetensors weights")

    def _find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except (OSError, ValueError, EntryNotFoundError) as error:
            if file != _CONFIG and _is_absent(error):
                return None
            raise self._refusal(
                f"it is not a folder, and the hub did not supply its {file} ({type(error).__name__}). "
                "Check the name, the network and, for a gated model, `hf auth login`"
            ) from error

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"model.path: cannot train {self.name}: {reason.strip().rstrip('.')}.")


def _is_absent(error: Exception) -> bool:
    """Whether the hub lacks a file. A failed connection must not pass for that: it would lose end tokens."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return huggingface_hub.is_offline_mode() or any(r is not None and r.status_code == 404 for r in responses)


def _as_list(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or [])
