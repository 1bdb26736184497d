"""A Hugging Face model: reading it, and writing its trained successor."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from milepost.errors import InputError
from milepost.models.architecture import FAMILIES, read_architecture
from milepost.models.decoder import Decoder, NamedWeights
from milepost.models.files import CONFIG, ModelFiles

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_GENERATION = "generation_config.json"
_SHARD_BYTES = 2**31
_TOKENIZER_FILES = (
    "tokenizer*",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


class Pretrained:
    """Opening one reads all but the weights, so that an unsupported model is refused before they download."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._files = files = ModelFiles(name)
        self._config, self._generation = files.read_json(CONFIG), files.read_json(_GENERATION)
        if (family := self._config.get("model_type")) not in FAMILIES:
            raise files.refusal(f"its model_type is {family!r}; supported: {', '.join(FAMILIES)}")
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.architecture = read_architecture(config)
        except Exception as error:
            raise files.refusal(str(error)) from error
        self.tokenizer = self._open_tokenizer()
        # Held in memory, so that the export does not depend on what the folder holds weeks from now.
        paths = [
            path for pattern in _TOKENIZER_FILES for path in files.folder.glob(pattern) if path.is_file()
        ]
        self._tokenizer_files = {path.relative_to(files.folder): path.read_bytes() for path in paths}
        # The end tokens are all that is taken from the checkpoint's generation settings.
        ends = (self._generation.get("eos_token_id"), config.eos_token_id, self.tokenizer.eos_token_id)
        self.stop_tokens = frozenset(token for end in ends for token in _as_list(end))

    def context_limit(self, wanted_tokens: int | None) -> int:
        limit = self.architecture.context_tokens
        if (wanted_tokens or 0) > limit:
            raise InputError(
                f"rollout.max_context_tokens is {wanted_tokens}. Lower it to the model's {limit}."
            )
        return wanted_tokens or limit

    def decode(self, tokens: list[int]) -> str:
        """The text as it was drawn. An id of the padded head, which the tokenizer lacks, adds none."""
        text: str = self.tokenizer.decode(
            tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return text

    def load_into(self, model: Decoder) -> None:
        try:
            model.load_weights(self._weights())
        except (ValueError, SafetensorError) as error:
            raise self._files.refusal(f"its weights are damaged or do not fit its config: {error}") from error

    def export(
        self,
        weights: NamedWeights,
        stop_tokens: Collection[int],
        folder: Path,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Writes the model's own files around new weights, so that whatever read the one reads the other.

        The weights keep their dtype unless one is given, and must not change until this returns.
        `save_pretrained` would rename keys, and transformers 4 would then silently use another RoPE.
        """
        tensors = dict(weights)
        dtype = dtype or tensors[_EMBEDDING].dtype
        dtype_keys = self._config.keys() & {"dtype", "torch_dtype"} or {"dtype"}
        config = self._config | dict.fromkeys(dtype_keys, str(dtype).removeprefix("torch."))
        generation = {key: value for key, value in self._generation.items() if key != "_from_model_config"}
        listed = _as_list(generation.get("eos_token_id"))
        if unlisted := sorted(set(stop_tokens) - set(listed)):
            generation["eos_token_id"] = listed + unlisted

        for file, content in [(CONFIG, config), (_GENERATION, generation)]:
            (folder / file).write_text(json.dumps(content, indent=2) + "\n")
        for path, data in self._tokenizer_files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(data)
        write_shards(tensors, dtype, folder)

    def _open_tokenizer(self) -> Any:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:
            raise self._files.refusal(f"its tokenizer is missing or does not load: {error}") from error
        # Without its files, transformers builds a tokenizer that holds the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise self._files.refusal(
                "it has no tokenizer files; add tokenizer.json and tokenizer_config.json"
            )
        return tokenizer

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        tied: dict[str, Tensor] = {}
        for path in self._files.weight_files():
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


def write_shards(tensors: Mapping[str, Tensor], dtype: torch.dtype, folder: Path) -> None:
    """In Hugging Face's layout. What is not already on the CPU in `dtype` is copied a shard at a time."""
    split = split_state_dict_into_shards_factory(
        dict(sorted(tensors.items())),
        get_storage_size=lambda tensor: tensor.numel() * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        _write_shard({name: tensors[name].to("cpu", dtype) for name in names}, folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_shard(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors ignores the umask.
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # It reports a full disk as an error of its own.
        raise OSError(str(error)) from error
    path.chmod(usual_mode)


def _as_list(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or [])
