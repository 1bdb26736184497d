"""A forecast as plain, aligned text."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from milepost.assembly.description import describe_places
from milepost.assembly.layout import Site
from milepost.assembly.rank_memory import Memory
from milepost.assembly.summary import counted, describe_batch, describe_bytes
from milepost.planning.advice import Advice
from milepost.planning.forecast import Forecast
from milepost.planning.machines import GIB

_DIVISIONS = ("replicas", "pipeline_ranks", "tensor_ranks", "sequence_ranks", "expert_ranks")
_IN_PROCESS = "in the run's process"
_COLUMNS = ("weights", "gradients", "optimizer", "activations", "KV", "other", "total")


def describe_forecast(forecast: Forecast, caveats: Iterable[str]) -> str:
    facts = [*_setting(forecast), *_placement(forecast), *_work(forecast), *_storage(forecast)]
    blocks = [_aligned(facts, left=2), _memory(forecast), "\n".join(caveats), _verdict(forecast)]
    return "\n\n".join(filter(None, blocks))


def describe_advice(advice: Sequence[Advice]) -> str:
    if not advice:
        return "No change that was tried makes it fit. Choose a larger GPU or a smaller model."
    lines = ["Each of these was planned, and fits:"]
    for arguments, forecast in advice:
        host, scratch, _ = map(describe_bytes, storage := forecast.storage)
        takes = [_hardware_used(forecast), *[f"{host} of host memory"] * bool(storage.host_bytes)]
        takes += [f"{scratch} of scratch disk"] * bool(storage.scratch_bytes)
        lines += [f"  {shlex.join(arguments)}", f"      takes {', '.join(takes)}"]
    return "\n".join(lines)


def _setting(forecast: Forecast) -> Iterator[tuple[str, str]]:
    config, shape, machines = forecast.first.config, forecast.first.shape, forecast.machines
    model = [f"{_rounded(shape.parameters)} parameters"]
    model += [f"{_rounded(shape.active_parameters)} active"] * bool(shape.mixture)
    model += [f"{_rounded(shape.adapter_parameters)} in an adapter"] * bool(shape.adapter)
    model += [f"in {str(forecast.first.layout.dtype).removeprefix('torch.')}"]
    model += [f"with matrices in {plan.format.name}"] if (plan := shape.quantisation) else []
    yield "Model", f"{config.model.path}: {', '.join(model)}"
    size = describe_bytes(machines.device_bytes)
    if machines.gpus:
        yield (
            "Hardware",
            f"{machines.name} of {size}, {machines.gpus} to a machine; it uses {_hardware_used(forecast)}",
        )
    else:
        yield "Hardware", f"this machine's CPU, with {size}; --gpu plans for a GPU"


def _placement(forecast: Forecast) -> Iterator[tuple[str, str]]:
    outline, layout, train = forecast.first, forecast.first.layout, forecast.first.train
    sizes = [f"{name.removesuffix('_ranks')} {n}" for name in _DIVISIONS if (n := getattr(train, name)) > 1]
    ranks = counted(train.ranks, f"{train.backend} rank") + f" ({', '.join(sizes)})" * bool(sizes)
    where = f"{_IN_PROCESS if layout.trainer_is_here else ranks} on {describe_places(layout.trainer)}"
    yield (
        "Trainer",
        where + ", with a critic" * (outline.trainers > 1) + ", with a reference" * outline.has_reference,
    )
    for label, site in (("Engines", layout.rollout), ("Evaluation", layout.evaluation)):
        if site and any(engine.site is site for engine in forecast.engines):
            where, cache = _engines(forecast, site)
            yield from ((label, where), ("", cache))


def _engines(forecast: Forecast, site: Site) -> tuple[str, str]:
    layout, engines = forecast.first.layout, [engine for engine in forecast.engines if engine.site is site]
    kind = counted(len(engines), "SGLang server" if engines[0].is_sglang else "native engine")
    if engines[0].is_sglang and forecast.first.config.sglang.urls:
        where = f"{kind}, attached, of {counted(len(site.slots[0].gpus), 'GPU')} each"
    else:
        where = f"{_IN_PROCESS if site.embedded else kind} on {describe_places(site.slots)}"
    where += ", taking turns with the trainer" * (layout.take_turns and site is layout.rollout)
    tokens = min(engine.cache_tokens for engine in engines)
    longest = max(outline.shape.context_tokens for outline in forecast.outlines.values())
    return where, f"each caches {tokens:,} tokens, or {tokens // longest:,} of the longest episodes"


def _work(forecast: Forecast) -> Iterator[tuple[str, str]]:
    for name, outline in forecast.outlines.items():
        running = f"; {outline.running_episodes:,} in flight" * outline.config.rolls_out
        yield f"Step of {name}" if name else "Step", describe_batch(outline) + running
        updates = counted(outline.train.updates_per_step, "optimizer update")
        tokens = outline.step_episodes * outline.shape.context_tokens
        yield "", f"at most {tokens:,} tokens in {updates}, for {counted(outline.config.run.steps, 'step')}"
    sized, most = forecast.micro_batches.budget.tokens, forecast.micro_batches.largest.rows
    yield "Micro-batch", f"sized for {counted(sized, 'token')} on each rank; the largest has {most:,}"
    if any(outline.config.rolls_out for outline in forecast.outlines.values()):
        transport = forecast.first.layout.rollout.transport
        how = f"by {transport}" if transport else "copied within the process"
        how += ", which writes only what changed" * (transport == "disk-delta")
        yield "Update", f"{describe_bytes(forecast.first.update_bytes)} of weights to each engine, {how}"


def _storage(forecast: Forecast) -> Iterator[tuple[str, str]]:
    host, scratch, checkpoint = forecast.storage
    if host:
        unchecked = "; --host-gib checks it" * (forecast.machines.host_bytes is None)
        yield "Host memory", f"{describe_bytes(host)} on each of the trainer's machines{unchecked}"
    if scratch:
        yield "Scratch disk", f"{describe_bytes(scratch)} on each of the trainer's machines"
    keep = forecast.first.config.checkpoint.keep
    room = f"room is needed for {keep + 1}" if keep else "none is written"
    yield "Checkpoint", f"{describe_bytes(checkpoint)}; {room}"


def _memory(forecast: Forecast) -> str:
    """Devices that hold the same share a row."""
    rows = Counter[tuple[str, Memory]]()
    for device in forecast.devices.values():
        roles = " + ".join(role if n == 1 else f"{role} x {n}" for role, n in device.roles.items())
        if forecast.first.layout.take_turns and "engine" in device.roles and len(device.roles) > 1:
            rows.update([(f"{roles}, training", device.training), (f"{roles}, sampling", device.sampling)])
        else:
            rows[roles, device.peak] += 1
    kind = "GPU" if forecast.machines.gpus else "CPU"
    body = (
        (roles, str(count), *(f"{part / GIB:.1f}" if part else "-" for part in (*memory.parts, memory.total)))
        for (roles, memory), count in rows.items()
    )
    return _aligned([(f"GiB on each {kind}", f"{kind}s", *_COLUMNS), *body], left=1)


def _verdict(forecast: Forecast) -> str:
    rows = [
        ("NO", f"{what}: {where} lacks {describe_bytes(lacking)}") if lacking else ("ok", what)
        for what, lacking, where in forecast.checks
    ]
    return f"{_aligned(rows, left=2)}\nIt {'fits' if forecast.fits else 'does not fit'}."


def _hardware_used(forecast: Forecast) -> str:
    return counted(len(forecast.devices), "GPU" if forecast.machines.gpus else "CPU")


def _aligned(rows: Sequence[Sequence[str]], left: int) -> str:
    """The first so many columns are flush left, and the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ((f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(row)) for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def _rounded(number: int) -> str:
    scale, unit = next((pair for pair in ((1e9, "B"), (1e6, "M")) if number >= pair[0]), (1e3, "k"))
    return f"{number / scale:,.1f}{unit}"
