"""Several runs, each of an adapter, on one base model and one engine."""

from collections.abc import Callable, Sequence

from milepost.assembly.caches import cache_room, engine_shape, fit_settings
from milepost.assembly.plan import Plan
from milepost.engines.fleet import EmbeddedFleet, Fleet
from milepost.engines.native import NativeEngine
from milepost.engines.native.adapter_view import AdapterView
from milepost.engines.router import Room
from milepost.errors import InputError
from milepost.models import Architecture, Model
from milepost.models.architecture import DecoderArchitecture


def check_sharing(shape: Architecture) -> None:
    if not isinstance(shape, DecoderArchitecture):
        raise InputError(
            "[adapters] needs Milepost's own decoder, and model.path runs on transformers' modules. "
            "Train each adapter in a run of its own."
        )


def share_engine(
    plans: Sequence[Plan], base: Model, trainer_busy_s: Callable[[], float | None]
) -> list[Fleet | None]:
    """A fleet for each that rolls out, with its share of the engine's room."""
    outlines = [plan.outline for plan in plans]
    demands = [outline.episodes_at(outline.layout.rollout) for outline in outlines]
    if not (sampling := [plan for plan, demand in zip(plans, demands, strict=True) if demand]):
        return [None] * len(plans)
    config, inputs, layout = sampling[0].config, sampling[0].inputs, sampling[0].layout
    shape, (cache_bytes,) = engine_shape(outlines), cache_room(outlines).values()
    settings = fit_settings(config.rollout, shape, layout.dtype, cache_bytes, sum(demands))
    model = inputs.pretrained.build_on(base, shape, layout.dtype).for_engine()
    engine = NativeEngine(
        model, settings, inputs.pretrained.decode, adapters=len(plans), trainer_busy_s=trainer_busy_s
    )

    def fleet(number: int, share: float) -> Fleet:
        room = Room(
            *(max(1, round(share * whole)) for whole in (settings.max_running_requests, engine.cache_tokens))
        )
        return EmbeddedFleet(AdapterView(engine, number), room)

    return [fleet(n, demand / sum(demands)) if demand else None for n, demand in enumerate(demands)]
