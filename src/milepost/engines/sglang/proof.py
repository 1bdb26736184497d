"""Whether a server holds the weights that it should. SGLang reports success for tensors that it skipped."""

import asyncio
import math
from collections.abc import Iterable, Iterator

from milepost.engines.http.connection import Connection
from milepost.engines.sglang.layout import Parameter, Slicing, parameters_of
from milepost.engines.sglang.matching import Held, as_held, guess_parameters, match
from milepost.engines.sglang.mixtures import may_fuse_shared_experts, rearrangements
from milepost.engines.sglang.scales import METHODS, as_named_there
from milepost.engines.sglang.terms import Terms
from milepost.engines.sglang.wire import Checksums, ServerInfo
from milepost.engines.sglang.witnesses import Digests, Witness, witness_of
from milepost.models import Architecture
from milepost.models.architecture import DecoderArchitecture
from milepost.runtime.waiting import results_of

PART_BYTES = 256 * 2**20
"""Hashing runs at about a gigabyte a second, while the server stands still."""
_CPU_MLP_MULTIPLE = 32
_TOWERS = ("visual.", "vision_tower.", "multi_modal_projector.")
"""No update changes them."""
_REARRANGING = ("modelopt-quant", "attn-cp-size", "dcp-size", "rl-on-policy-target")


def unknown_layouts(info: ServerInfo, terms: Terms) -> Iterator[str]:
    """Why a server may hold a decoder's weights otherwise than `layout` says."""
    shape, ranks = terms.shape, info.tp_size
    ours = METHODS if terms.is_packed else ()  # On some GPUs, SGLang copies that from the model's config.
    if info.is_set("quantization") and info.value_of("quantization") not in ours:
        yield "it runs with --quantization"
    yield from (f"it runs with --{option}" for option in _REARRANGING if info.is_set(option))
    if info.attn_dp_size > 1:
        yield "it runs with --attn-dp-size"
    yield from rearrangements(info, shape)
    is_uneven = any(size % (_CPU_MLP_MULTIPLE * ranks) for size in _mlp_sizes(shape))
    if info.device == "cpu" and (is_uneven or shape.key_heads % ranks):
        yield "on a CPU it pads this model's layers"


class Prover:
    def __init__(self, admin: Connection, info: ServerInfo, terms: Terms) -> None:
        self._admin, self._terms, self._sizes = admin, terms, info.parallelism
        shape = terms.shape
        self._slicing = Slicing(info.tp_size, shape.key_heads, terms.dtype, info.ep_size)
        self.proofs = 0
        self._last_seen: tuple[Digests, Held] | None = None
        self.is_exact = True
        """Otherwise only norms can be compared, and other parameters can only be seen to change."""
        self._knows_layout = isinstance(shape, DecoderArchitecture)
        self._parameters: list[Parameter] = []
        """Without a known layout, they are found when the server first holds weights of ours."""
        if self._knows_layout:
            self._expect_layout(info)
        if info.pp_size > 1:
            self._warn_of_a_gap(
                "SGLang tells the checksums of its first pipeline stage alone, so updates to the others are "
                "not proved. Watch logprob_gap."
            )

    @property
    def is_complete(self) -> bool:
        return self.is_exact and self._knows_layout and self._sizes.pipeline == 1

    def weaken(self, reason: str) -> None:
        self.is_exact = False
        self._warn_of_a_gap(
            f"SGLang's layout of the weights cannot be reproduced, because {reason}. After an update, only "
            "the norms are compared bit for bit, and other weights are checked to have changed. "
            "Watch logprob_gap."
        )

    async def differences_from_start(self, *, thorough: bool) -> list[Parameter]:
        """Unless thorough, among one part and one parameter of each kind. It may raise ValueError."""
        if not self._parameters:
            await self._find_parameters(witness_of(self._terms.starting_weights))
            return []
        kinds = {parameter.kind: parameter for parameter in self._parameters}
        chosen = self._parameters if thorough else [*self._parts[0], *kinds.values()]
        if not self.is_exact:
            chosen = self._norms
        return self._differences(chosen, *await self._ask(chosen, witness_of(self._terms.starting_weights)))

    async def prove(self, version: int, witness: Witness) -> None:
        """Raises ValueError. It checks everything until it has once succeeded, and then each part in turn."""
        if not self._parameters:
            await self._find_parameters(witness)
        if self.is_exact:
            compared = self._parts[self.proofs % len(self._parts)] if self.proofs else self._parameters
            watched = []
        else:
            compared, watched = self._norms, [p for p in self._parts[0] if not p.is_norm]
        ours, theirs = await self._ask([*compared, *watched], witness)
        if wrong := self._differences(compared, ours, theirs):
            raise ValueError(
                f"The engine at {self._admin.url} does not hold the weights that it was sent: "
                f"{len(wrong)} of {len(compared)} checksums differ, first that of {wrong[0].name}"
            )
        seen = {p.name: ours[p.name] for p in watched}, {p.name: theirs.get(p.name, []) for p in watched}
        if self._last_seen and seen[0] != self._last_seen[0] and seen[1] == self._last_seen[1]:
            raise ValueError(f"The engine at {self._admin.url} still holds its earlier {watched[0].name}")
        # A server most likely held version 0 already, so a skipped tensor would not have shown.
        self.proofs, self._last_seen = self.proofs + (version > 0), seen

    def _warn_of_a_gap(self, in_updates: str) -> None:
        """Under an adapter, the weights are compared once, and never updated."""
        at_start = "Only some of SGLang's weights can be compared with model.path. Watch logprob_gap."
        self._terms.warn_once(at_start if self._terms.lora else in_updates)

    def _expect_layout(self, info: ServerInfo) -> None:
        terms, shape = self._terms, self._terms.shape
        self._parameters = parameters_of(terms.starting_weights, shape.mixture)
        if staging := terms.staging:
            adapted = terms.lora.targets if terms.lora else []
            self._parameters = [as_named_there(p, staging.renames_scales, adapted) for p in self._parameters]
        if may_fuse_shared_experts(info, shape):  # It would refuse their names.
            self._parameters = [p for p in self._parameters if ".shared_experts." not in p.name]
        for reason in unknown_layouts(info, terms):
            self.weaken(reason)

    async def _find_parameters(self, witness: Witness) -> None:
        guesses = guess_parameters(self._terms.starting_weights)
        ours, theirs = await witness(tuple(guesses), self._slicing), await self._ask_server(None)
        self._parameters = match(guesses, ours, theirs, self._sizes.data)
        if not self._parameters:
            raise ValueError(f"The engine at {self._admin.url} holds none of the weights that it should")
        trained = [name for name in theirs if not name.startswith(_TOWERS)]
        if len(self._parameters) < len(trained):
            self._warn_of_a_gap(
                f"After an update, {len(self._parameters)} of SGLang's {len(trained)} tensors are compared "
                "bit for bit. It holds the others in forms of its own. Watch logprob_gap."
            )

    @property
    def _parts(self) -> list[list[Parameter]]:
        model_bytes = self._terms.shape.parameters * self._terms.dtype.itemsize
        count = min(math.ceil(model_bytes / PART_BYTES), len(self._parameters))
        return [self._parameters[first::count] for first in range(count)]

    @property
    def _norms(self) -> list[Parameter]:
        return [parameter for parameter in self._parameters if parameter.is_norm]

    def _differences(self, chosen: Iterable[Parameter], ours: Digests, theirs: Held) -> list[Parameter]:
        def agrees(name: str) -> bool:
            if self._sizes.pipeline > 1 and theirs and name not in theirs:
                return True
            return sorted(theirs.get(name, [])) == as_held(ours[name], self._sizes.data)

        return [parameter for parameter in chosen if not agrees(parameter.name)]

    async def _ask(self, chosen: Iterable[Parameter], witness: Witness) -> tuple[Digests, Held]:
        parameters = tuple(dict.fromkeys(chosen))
        ours = asyncio.ensure_future(witness(parameters, self._slicing))
        theirs = asyncio.create_task(self._ask_server(parameters))
        await results_of([ours, theirs])
        return ours.result(), theirs.result()

    async def _ask_server(self, parameters: tuple[Parameter, ...] | None) -> Held:
        # A pipeline stage refuses the names of other stages' parameters, so each hashes all of its own.
        names = None if parameters is None or self._sizes.pipeline > 1 else [p.name for p in parameters]
        body = {"action": "raw_checksum", "selector": "target", "names": names}
        held: Held = {}
        for rank in (await self._admin.ask("/weights_checker", body, Checksums)).ranks:
            for name, digest in rank.checksums.items():
                held.setdefault(name, []).append((rank.parallelism_info[0].tp_rank, digest))
        return held


def _mlp_sizes(shape: Architecture) -> list[int]:
    if not (mixture := shape.mixture):
        return [shape.mlp_size]
    return [mixture.expert_size, *[shape.mlp_size] * (len(mixture.layers) < shape.layers)]
