"""The shape of any model, and all that Milepost's own decoder is built from."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from milepost.models.lora.layers import Adapter
from milepost.models.quantisation.plan import Quantisation
from milepost.models.vision.processor import TEXT_ONLY, Vision

ROUTER_BIAS = "mlp.gate.e_score_correction_bias"


def dtype_of(name: str, precision: torch.dtype) -> torch.dtype:
    """What the weight of this name is held in, by a model that computes in `precision`."""
    return torch.float32 if name.endswith(ROUTER_BIAS) else precision


class ExpertNames(NamedTuple):
    """Hugging Face's, within a layer. `{}` stands for an expert's number."""

    router: str
    gate: str
    up: str
    down: str
    module: str = "mlp.experts"
    """What holds them all in transformers, under whatever names the files have."""

    @property
    def are_stacked(self) -> bool:
        """Whether one weight holds all the experts' gates and ups, and another all their downs."""
        return self.gate == self.up


@dataclass(frozen=True, kw_only=True)
class Mixture:
    layers: tuple[int, ...]
    """The model's layers that have experts."""
    experts: int
    chosen: int
    """By each token, in each of those layers."""
    expert_size: int
    shared_size: int = 0
    """Of the MLP that every token goes through as well."""

    @property
    def route_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.experts <= 2**8 else np.int16)

    def can_take(self, routes: NDArray[Any]) -> bool:
        """Whether they name, for each token and layer, the right number of different experts."""
        if routes.shape[1:] != (len(self.layers), self.chosen) or routes.dtype.kind not in "iu":
            return False
        ordered = np.sort(routes)
        are_distinct = (ordered[..., :-1] < ordered[..., 1:]).all()
        return bool(are_distinct and (ordered[..., 0] >= 0).all() and (ordered[..., -1] < self.experts).all())


@dataclass(frozen=True, kw_only=True)
class DecoderMixture(Mixture):
    names: ExpertNames
    normalized: bool = True
    """Whether the shares of a token's experts add up to `gain`."""
    gain: float = 1.0
    affinity: Literal["softmax", "sigmoid"] = "softmax"
    """A sigmoid comes with a bias that steers the choice."""
    groups: int = 1
    chosen_groups: int = 1
    """A token's experts come from so many of the groups."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What memory and batches are planned from. Where layers differ, a size is the largest."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    key_heads: int
    head_dim: int
    layers: int
    tied_embeddings: bool
    context_tokens: int
    parameters: int
    """At least those of the matrices, which are all but a few."""
    expert_parameters: int
    """Of those, the routed experts'."""
    mixture: Mixture | None
    packs_trees: bool
    """Whether sequences can share one row of tokens, and so their prefixes."""
    vision: Vision = field(default=TEXT_ONLY, compare=False, repr=False)
    adapter: Adapter | None = None
    """With one, all else is frozen."""
    adapter_parameters: int = 0
    is_critic: bool = False
    """It has a head that gives one number for each token, and learns that."""
    quantisation: Quantisation | None = field(default=None, repr=False)
    is_packed: bool = False
    """An engine's model holds codes and scales. A trainer's holds the values that they are made from."""

    @property
    def packing(self) -> Quantisation | None:
        """Of the weights that make a version. An adapter's are never quantised."""
        return None if self.adapter else self.quantisation

    def engine_bytes(self, dtype: torch.dtype) -> int:
        """Of an engine's weights, and the room to unpack them in."""
        plain, plan = self.parameters + self.adapter_parameters, self.quantisation
        if not plan:
            return plain * dtype.itemsize
        return (plain - plan.parameters) * dtype.itemsize + plan.nbytes + plan.working_bytes(dtype)

    def packs(self, with_images: bool) -> bool:
        return self.packs_trees

    @property
    def qkv_size(self) -> int:
        return (self.query_heads + 2 * self.key_heads) * self.head_dim

    @property
    def active_parameters(self) -> int:
        """Those that one token meets."""
        share = self.mixture.chosen / self.mixture.experts if self.mixture else 0
        return self.parameters - round(self.expert_parameters * (1 - share))


@dataclass(frozen=True, kw_only=True)
class DecoderArchitecture(Architecture):
    mixture: DecoderMixture | None
    windows: tuple[int | None, ...]
    """For each layer, its sliding window."""
    norm_eps: float
    head_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope_frequencies: tuple[float, ...]
    """Each turns a pair of a head's dimensions. Those beyond the pairs stay as they are."""
    rope_gain: float
    embedding_gain: float = 1.0
    update_gain: float = 1.0
    """On what attention and MLP add to the state."""
    logit_gain: float = 1.0

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.query_heads // self.key_heads
