"""A Hugging Face model: what it is, its weights, and the model that computes with them."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoTokenizer,
)

from milepost.config import ModelConfig
from milepost.errors import InputError
from milepost.kernels import Kernels
from milepost.models.architecture import Architecture, DecoderArchitecture, DecoderMixture
from milepost.models.decoder import Decoder
from milepost.models.description import GENERATION, PROCESSOR_FILES, Description, as_list
from milepost.models.families import read_architecture, unstacked
from milepost.models.files import CONFIG, ModelFiles
from milepost.models.general.architecture import GeneralArchitecture
from milepost.models.general.blueprint import Blueprint
from milepost.models.general.model import GeneralModel
from milepost.models.general.naming import Naming, name_weights
from milepost.models.general.trials import examine, one_line
from milepost.models.model import Model
from milepost.models.network import copy_weights, give_storage
from milepost.models.quantisation.checkpoints import SECTION
from milepost.models.vision.processor import TEXT_ONLY, ImageProcessor, NoImages, Vision, open_processor
from milepost.models.vision.samples import drawn_image
from milepost.models.vision.tower import Tower

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_blueprint(files: ModelFiles, trusts_code: bool) -> Blueprint:
    """Raises InputError unless the config is that of a causal language model whose code may be run."""
    settings = files.read_json(CONFIG)
    family = str(settings.get("model_type"))
    has_code = "AutoModelForCausalLM" in (settings.get("auto_map") or {})
    kinds = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    is_known = family in CONFIG_MAPPING and any(CONFIG_MAPPING[family] in kind for kind in kinds)
    if settings.get(SECTION) and not files.is_fp8:
        raise files.refusal(
            "it is quantised, and not as FP8 in blocks of 128. Use the model that it was made from, "
            "such as its bf16 release or a run's final/, which model.precision can quantise"
        )
    if not is_known and not has_code:
        raise files.refusal(
            f"its model_type is {family!r}, for which transformers has no causal language model. "
            "If it is a new one, upgrade transformers"
        )
    if not is_known and not trusts_code:
        raise files.refusal(
            "it needs code of its own. If you have read that code and trust it, set "
            "model.trust_remote_code = true, or pass --trust-remote-code"
        )
    try:
        config = AutoConfig.from_pretrained(files.name, trust_remote_code=trusts_code)
        vars(config).pop(SECTION, None)  # The weights are unpacked as they are read.
        return Blueprint(config, trusts_code and has_code)
    except Exception as error:
        raise files.refusal(str(error)) from error


def read_vision(files: ModelFiles, blueprint: Blueprint, arguments: Mapping[str, Any]) -> Vision:
    """A model whose processor cannot be used still trains on text."""
    config, vision = blueprint.config, TEXT_ONLY
    if blueprint.trusts_code:
        vision = NoImages("it runs code of its own")
    elif type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "text_config"):
        vision = NoImages(f"it has no {' or '.join(PROCESSOR_FILES[:2])}")
        if [file for file in PROCESSOR_FILES if files.read_json(file)]:
            tokenizer = open_tokenizer(files, trusts_code=False)
            try:
                processor = open_processor(files.name, config, tokenizer, arguments)
                if arguments:  # A wrong value shows only in use.
                    processor.process(["", ""], [drawn_image(0, 256, 256)])
                return processor
            except InputError:
                raise
            except Exception as error:
                reason = one_line(error.__cause__ or error)
                if arguments:
                    raise InputError(
                        f"model.image_args: the model's processor fails with these ({reason})."
                    ) from error
                vision = NoImages(f"its processor does not load ({reason})")
    if arguments:
        raise InputError(f"model.image_args has no effect, because {vision.reason}. Remove it.")
    return vision


def architecture_of(blueprint: Blueprint, vision: Vision) -> Architecture:
    """Milepost's own decoder wherever it computes the same model."""
    own = None if blueprint.trusts_code else read_architecture(blueprint.config)
    return own or examine(blueprint, vision)


class Pretrained:
    """Opening one reads all but the weights, so that an unsupported model is refused before they download."""

    def __init__(
        self,
        name: str,
        trusts_code: bool = False,
        image_args: Mapping[str, Any] | None = None,
        vision: Vision | None = None,
    ) -> None:
        """`vision` takes the place of the processor in its files."""
        self.name, self.trusts_code = name, trusts_code
        self._files = files = ModelFiles(name)
        self.is_fp8 = files.is_fp8
        blueprint = read_blueprint(files, trusts_code)
        vision = vision or read_vision(files, blueprint, image_args or {})
        try:
            self.architecture = architecture_of(blueprint, vision)
        except Exception as error:
            raise files.refusal(str(error)) from error
        self._open_beyond_config(blueprint, vision)

    def _open_beyond_config(self, blueprint: Blueprint, vision: Vision) -> None:
        files = self._files
        self.tokenizer = open_tokenizer(files, self.trusts_code, vision)
        self._tower = cache(self._new_tower)
        config, text = blueprint.config, blueprint.config.get_text_config(decoder=True)
        for file in PROCESSOR_FILES if text is not config else ():
            files.read_json(file)  # Which downloads it, for exports.
        self._description = Description(files)
        self._predicting_layers = files.read_json(CONFIG).get("num_nextn_predict_layers") or 0
        self.stop_tokens = stop_tokens_of(files, blueprint, self.tokenizer)

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        return cls(config.path, config.trust_remote_code, config.image_args)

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

    def build(
        self,
        shape: Architecture,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        allocate: bool = True,
        frozen_as: torch.dtype | None = None,
    ) -> Model:
        """`shape` is its architecture, with any context. Without `allocate`, it has no weights."""
        model: Model
        if isinstance(shape, DecoderArchitecture):
            model = Decoder(shape, kernels, dtype, device, allocate, frozen_as)
        else:
            assert isinstance(shape, GeneralArchitecture)
            towers = partial(self._tower, device) if isinstance(shape.vision, ImageProcessor) else None
            model = GeneralModel(
                shape, self._naming.rows, kernels, dtype, device, allocate, frozen_as, towers
            )
        if allocate:
            weights = self.weights()
            if shape.quantisation and shape.is_packed:
                weights = shape.quantisation.pack(weights, dtype, device)
            with self.reading_weights():
                model.load_weights(chain(weights, model.starting_additions()))
        return model

    def build_for_engine(
        self, shape: Architecture, kernels: Kernels, dtype: torch.dtype, device: torch.device
    ) -> Model:
        return self.build(replace(shape, is_packed=shape.quantisation is not None), kernels, dtype, device)

    def build_on(self, base: Model, shape: Architecture, dtype: torch.dtype) -> Model:
        """With a new adapter, on the very weights that lie frozen in `base`."""
        model, shared = (
            self.build(shape, base.kernels, dtype, base.device, False, base.frozen_as),
            base.tensors(),
        )
        for number, tensor in enumerate(model.tensors()):
            is_own = tensor.requires_grad
            give_storage(
                tensor, torch.zeros_like(tensor, device=base.device) if is_own else shared[number].detach()
            )
        copy_weights(model.starting_additions(), model.published_weights())
        return model

    @cached_property
    def untrained(self) -> dict[str, Tensor]:
        """What every export keeps as it is: multi-token prediction, a vision tower."""
        with self.reading_weights():
            return dict(self._files.tensors(lambda n: self._predicts_ahead(n) or n in self._naming.spare))

    @contextmanager
    def reading_weights(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, SafetensorError) as error:
            raise self._files.refusal(f"its weights are damaged or do not fit its config: {error}") from error
        except NotImplementedError as error:
            raise self._files.refusal(f'it fails the check "weight update": {error}') from error

    def weights(self, unwanted: Collection[str] = ()) -> Iterator[tuple[str, Tensor]]:
        """The model's but for the `unwanted`, mapped from their files unless they had to be unpacked."""
        return (pair for pair in self._weights(unwanted) if pair[0] not in unwanted)

    def _weights(self, unwanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        _, aliases, spare = self._naming
        tied, mixture = dict[str, Tensor](), self.architecture.mixture
        for name, tensor in self._files.tensors(lambda name: name not in unwanted):
            if name in aliases or name in aliases.values():
                first = tied.setdefault(aliases.get(name, name), tensor)
                if first is not tensor and not torch.equal(first, tensor):
                    raise ValueError(
                        "the head differs from the embedding, so set tie_word_embeddings to false"
                    )
            elif not (name.endswith("rotary_emb.inv_freq") or name in spare or self._predicts_ahead(name)):
                yield from (
                    unstacked(mixture, name, tensor)
                    if isinstance(mixture, DecoderMixture)
                    else [(name, tensor)]
                )
        yield from tied.items()

    def renames_experts(self) -> bool:
        """Whether `weights` gives them other names than their files do."""
        with self.reading_weights():
            stored = dict(self._files.tensors())
            return any(name not in stored and name != _EMBEDDING for name, _ in self.weights())

    def write_description(
        self,
        stop_tokens: Collection[int],
        dtype: torch.dtype | None,
        folder: Path,
        packing: Mapping[str, Any] | None = None,
    ) -> None:
        self._description.write(stop_tokens, dtype, folder, packing)

    @property
    def tower_weights(self) -> dict[str, Tensor]:
        return self.untrained if isinstance(self.architecture.vision, ImageProcessor) else {}

    @property
    def processor_files(self) -> list[Any]:
        """What they hold, if they are in use."""
        return [self._files.read_json(file) for file in PROCESSOR_FILES] if self.tower_weights else []

    def _new_tower(self, device: torch.device, dtype: torch.dtype) -> Tower:
        shape = self.architecture
        assert isinstance(shape, GeneralArchitecture)
        assert isinstance(shape.vision, ImageProcessor)
        weights = {target: self.untrained[name] for name, target in self._naming.spare.items()}
        return Tower(shape.blueprint, shape.vision, weights, device, dtype)

    @cached_property
    def _naming(self) -> Naming:
        shape = self.architecture
        if not isinstance(shape, GeneralArchitecture):  # The decoder knows its own names.
            return Naming({}, {_HEAD: _EMBEDDING} if shape.tied_embeddings else {}, {})
        with self.reading_weights():
            shapes = {n: tensor.shape for n, tensor in self._files.tensors() if not self._predicts_ahead(n)}
            return name_weights(shape.blueprint.hollow(torch.float32), shapes)

    def _predicts_ahead(self, name: str) -> bool:
        """Such layers have names of their own, or follow the decoder's if the config counts them."""
        if layer := re.match(r"model\.layers\.(\d+)\.", name):
            return 0 <= int(layer[1]) - self.architecture.layers < self._predicting_layers
        return bool(re.match(r"(model\.)?mtp[._]", name))


def open_tokenizer(files: ModelFiles, trusts_code: bool, vision: Vision | None = None) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.name, trust_remote_code=trusts_code)
    except Exception as error:
        raise files.refusal(f"its tokenizer is missing or does not load: {error}") from error
    # Without its files, transformers builds a tokenizer that holds the special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise files.refusal("it has no tokenizer files; add tokenizer.json and tokenizer_config.json")
    if isinstance(vision, ImageProcessor):  # The tokenizer's may be that of the model it was built from.
        tokenizer.chat_template = vision.chat_template or tokenizer.chat_template
    return tokenizer


def stop_tokens_of(files: ModelFiles, blueprint: Blueprint, tokenizer: Any) -> frozenset[int]:
    """They are all that is taken from the checkpoint's generation settings."""
    configs = (blueprint.config, blueprint.config.get_text_config(decoder=True), tokenizer)
    ends = [
        files.read_json(GENERATION).get("eos_token_id"),
        *(getattr(c, "eos_token_id", None) for c in configs),
    ]
    return frozenset(token for end in ends for token in as_list(end))
