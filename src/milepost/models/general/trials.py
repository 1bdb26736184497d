"""What may be done with an architecture, found by trying it on a shrunken copy.

Nothing is assumed from its name. What training cannot do without is demanded, and the rest is used only
where it changes no result.
"""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milepost.errors import InputError, RunError
from milepost.images import moved, split_images
from milepost.kernels import Segments, select_kernels
from milepost.models.general.architecture import GeneralArchitecture, describe
from milepost.models.general.blueprint import Blueprint, reference_kernels, text_decoder_of
from milepost.models.general.layouts import TREE_LAYER_TYPES, LeftPadded, over_segments, shown_left_padded
from milepost.models.general.model import GeneralModel
from milepost.models.general.pairs import Pair, image_pair, text_pair
from milepost.models.model import Route
from milepost.models.network import give_storage
from milepost.models.shrinking import shrunken, shrunken_ids
from milepost.models.vision.processor import TEXT_ONLY, ImageProcessor, NoImages, Vision
from milepost.models.vision.showing import Shown
from milepost.models.vision.tower import Tower

_CPU = torch.device("cpu")
_TOLERANCE = 1e-3
"""Of a token's logits, relative to their size. Rounding in fp32 stays far below, and faults far above."""
_REASON_CHARACTERS = 400
_PADDING, _DRAWN = 21, 4


class FailedCheck(InputError):
    def __init__(self, check: str, error: Exception) -> None:
        self.check, self.reason = check, one_line(error)
        super().__init__(f'it fails the check "{check}" ({self.reason}), and would be trained wrongly')


def one_line(error: BaseException) -> str:
    """A bare key or attribute would say nothing without its type."""
    text = " ".join(str(error).split())[:_REASON_CHARACTERS]
    return (
        text
        if text and isinstance(error, ValueError | InputError | RunError)
        else f"{type(error).__name__}: {text}"
    )


def examine(blueprint: Blueprint, vision: Vision) -> GeneralArchitecture:
    """Raises FailedCheck unless the model can be trained. One that fails with images trains on text."""
    if isinstance(vision, ImageProcessor):
        try:
            return _examine(dataclasses.replace(blueprint, sees=True), vision)
        except FailedCheck as failure:
            vision = NoImages(f'with them it fails the check "{failure.check}" ({failure.reason})', True)
    return _examine(blueprint, vision)


def _examine(blueprint: Blueprint, vision: Vision) -> GeneralArchitecture:
    try:
        shape = dataclasses.replace(describe(blueprint), vision=vision)
    except Exception as error:
        raise InputError(f"transformers cannot build it from its config.json ({one_line(error)})") from error
    try:
        reference = shrunken(blueprint)
    except Exception as error:
        raise FailedCheck("a shrunken copy runs", error) from error
    small = dataclasses.replace(blueprint, config=copy.deepcopy(reference.config))
    text_decoder_of(reference).set_attn_implementation(
        "eager"
    )  # The plainest form, which leaves nothing out.
    with torch.no_grad(), reference_kernels(reference):
        trials = _Trials(small, reference, text_pair(), TEXT_ONLY)
        packs, pads = trials.abilities(set(shape.settings.get("layer_types") or ()) <= TREE_LAYER_TYPES)
        shape = dataclasses.replace(shape, packs_trees=packs, pads_left=pads)
        if isinstance(vision, ImageProcessor):
            vision = vision.translated(partial(shrunken_ids, blueprint.config))
            try:
                pair = image_pair(vision)
            except Exception as error:
                raise FailedCheck("tokens against its processor", error) from error
            packs, pads_images = _Trials(small, reference, pair, vision).abilities(packs)
            shape = dataclasses.replace(shape, packs_images=packs, pads_left=pads and pads_images)
        if shape.mixture and _fault_in(trials.replay):
            return dataclasses.replace(shape, mixture=None, expert_parameters=0, has_hidden_routers=True)
    return shape


def _fault_in(trial: Callable[[], None]) -> Exception | None:
    try:
        trial()
    except Exception as error:
        return error
    return None


class _Trials:
    """Each token keeps its experts, or a near tie could fail any trial."""

    def __init__(self, blueprint: Blueprint, reference: Any, pair: Pair, vision: Vision) -> None:
        self._blueprint, self._reference, self._pair, self._vision = blueprint, reference, pair, vision
        self._tokens, self._length = pair.tokens, pair.tokens.shape[1]
        self._routes: dict[int, Tensor] = {}

    def abilities(self, may_pack: bool) -> tuple[bool, bool]:
        """Whether it packs trees, and pads on the left. Raises FailedCheck."""
        demanded: dict[str, Callable[[], None]] = {
            "logits against transformers": self.logits,
            "no token sees a later one": self.causality,
            "prefill against decode": partial(self.decoding, shorter_by=0),
        }
        for name, trial in demanded.items():
            if fault := _fault_in(trial):
                raise FailedCheck(name, fault) from fault
        return may_pack and not _fault_in(self.tree), not _fault_in(partial(self.decoding, _PADDING))

    def logits(self) -> None:
        reference, tokens, (first, second) = self._reference, self._tokens, self._pair.images
        self._model = model = self._build()
        self._expected = torch.cat([reference(**own, use_cache=False).logits for own in self._pair.inputs])

        def record(layer: int, experts: Tensor) -> Tensor:
            self._routes[layer] = experts.unflatten(0, tokens.shape)
            return experts

        shown = Shown(first + moved(second, self._length))
        hidden = model.forward(
            tokens, torch.arange(self._length).expand(2, -1), route=record, shown=shown
        ).hidden
        if self._expected.shape[-1] != model.architecture.vocab_size:
            raise ValueError("its logits are not one for each id")
        self._compare(hidden.flatten(0, 1), self._expected.flatten(0, 1))

    def causality(self) -> None:
        cells = torch.arange(fork := self._pair.fork)
        shown = Shown(split_images(self._pair.images[0], fork)[0])
        passed = self._model.forward(
            self._tokens[:1, :fork], cells[None], route=self._replaying(cells), shown=shown
        )
        self._compare(passed.hidden[0], self._expected[0, :fork])

    def decoding(self, shorter_by: int) -> None:
        """As the engine does it: a prefill, then a token at a time, with the cache's rows chosen anew."""
        model, ends = self._model, torch.tensor([0, shorter_by]).neg() + self._length - _DRAWN
        prompts = [self._tokens[n, : ends[n]].numpy() for n in range(2)]
        tokens, positions, is_real = LeftPadded.of(prompts, _CPU)
        route = self._replaying(positions + torch.tensor([[0], [self._length]]))
        shown = shown_left_padded(prompts, self._pair.images)
        hidden, cache, shifts = model.forward(
            tokens, positions, is_real, caches=True, route=route, shown=shown
        )
        self._compare(hidden[:, -1], self._expected[[0, 1], ends - 1])
        rows = torch.tensor([1, 0, 1])
        cache.reorder_cache(rows)
        is_real = is_real[rows]
        for step in range(_DRAWN):
            at, is_real = ends[rows] + step, torch.nn.functional.pad(is_real, (0, 1), value=1)
            route = self._replaying(rows * self._length + at)
            tokens, positions = self._tokens[rows, at][:, None], (at + shifts[rows])[:, None]
            hidden, cache, _ = model.forward(tokens, positions, is_real, cache, caches=True, route=route)
            self._compare(hidden[:, 0], self._expected[rows, at])

    def tree(self) -> None:
        """One sequence whole, the other's own part as its branch, and the other again as a second tree."""
        length, fork, (first, second) = self._length, self._pair.fork, self._pair.images
        whole, tail = np.arange(length), np.arange(fork, length)
        cells = torch.from_numpy(np.concatenate([whole, length + tail, length + whole]))
        lengths = np.array([fork, len(tail), len(tail), length], np.int32)
        starts, unused = np.array([0, fork, fork, 0], np.int32), np.empty(0, np.int32)
        segments = Segments(lengths, starts, unused, unused, 1, lengths.cumsum()[[2, 1, 2, 3]])
        images = first + moved(split_images(second, fork)[1], length) + moved(second, length + len(tail))
        tokens = self._tokens.flatten()[cells]
        hidden = over_segments(self._model, tokens, segments, False, self._replaying(cells), images)
        self._compare(hidden, self._expected.flatten(0, 1)[cells])

    def replay(self) -> None:
        """The experts that were asked for must be the ones that compute, and each must count."""
        model, mixture = self._model, self._model.architecture.mixture
        assert mixture
        wanted = {
            n: (routes.flatten(0, 1) + mixture.experts // 2 + 1) % mixture.experts
            for n, routes in self._routes.items()
        }
        arrived: list[Tensor] = []

        def note(_: object, arguments: Any, keywords: Any) -> None:
            tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
            if not all(tensor.all() for tensor in tensors[1:] if tensor.is_floating_point()):
                raise ValueError("a replayed expert has no share")
            arrived.extend(tensor for tensor in tensors if tensor.dtype == torch.long)

        for module in model.mixtures():
            module.get_submodule("experts").register_forward_pre_hook(note, with_kwargs=True)
        model.forward(self._tokens, torch.arange(self._length).expand(2, -1), route=lambda n, _: wanted[n])
        if len(wanted) != len(mixture.layers) or not torch.equal(
            torch.cat(arrived), torch.cat([*wanted.values()])
        ):
            raise ValueError("other experts computed")

    def _build(self) -> GeneralModel:
        """With the reference's weights."""
        blueprint = self._blueprint
        shape = dataclasses.replace(describe(blueprint), packs_trees=True, vision=self._vision)
        theirs, towers = self._reference.state_dict(), None
        if isinstance(self._vision, ImageProcessor):
            towers = partial(Tower, blueprint, self._vision, theirs, _CPU)
        model = GeneralModel(shape, {}, select_kernels(_CPU), torch.float32, _CPU, False, towers=towers)
        for ours, name in {t: name for name, t in model.inner.state_dict(keep_vars=True).items()}.items():
            give_storage(ours, theirs[name].clone())
        return model

    def _replaying(self, cells: Tensor) -> Route:
        return lambda layer, _: self._routes[layer].flatten(0, 1)[cells.flatten()]

    def _compare(self, hidden: Tensor, expected: Tensor) -> None:
        errors = (self._model.logits(hidden) - expected).norm(dim=1) / expected.norm(dim=1)
        if not errors.max() <= _TOLERANCE:
            raise ValueError(f"a token's logits are off by {errors.max():.1e} of their size")
