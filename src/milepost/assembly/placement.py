"""Where the trainer's ranks and the engines live, and how weights get from the ones to the others."""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from milepost import hardware
from milepost.assembly.layout import Layout, Site
from milepost.config import Config
from milepost.errors import InputError
from milepost.models.architecture import Architecture, DecoderArchitecture
from milepost.observe import Progress
from milepost.runtime.machine import Machine
from milepost.runtime.workers import LOOPBACK, Cluster, Host, Need, Slot
from milepost.trainers.backends import fits_one_process
from milepost.weights import TransportName, transport_is_available

_TRANSPORT_NEEDS: dict[TransportName, str] = {
    "cuda-ipc": "needs native engines, all on the trainer's one GPU",
    "shared-memory": "needs native engines on the trainer's machine, and Linux",
    "p2p": "needs native engines",
    "disk": "needs native engines",
}


HasTransport = Callable[[TransportName], bool]


class Premises(NamedTuple):
    """One machine: this one, or one that is only planned for."""

    device: torch.device
    gpus: int
    open_host: Callable[[int | None], Host]
    """Given the GPU that the run's own process computes on."""
    has_transport: HasTransport


def plan_layout(config: Config, stack: ExitStack, *, has_trainer: bool) -> Layout:
    """On a cluster, what it reserves stays ours until `stack` closes. Nothing is started."""
    if address := cluster_address(config, has_trainer):
        refuse_named_gpus(config)
        try:
            from milepost.runtime.ray import RayCluster
        except InputError as error:
            setting = "cluster.address" if config.cluster.address else "the variable RAY_ADDRESS"
            raise InputError(f"{error}\nTo stay on this machine instead, unset {setting}.") from error

        cluster = stack.enter_context(RayCluster(address, config.cluster.wait_s, Progress(steps=0).note))
        return plan_on_cluster(config, cluster, transport_is_available, has_trainer)
    device = hardware.choose_device(config.model)
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    here = Premises(device, gpus, partial(Machine, LOOPBACK), transport_is_available)
    return plan_on_machine(config, here, has_trainer)


def cluster_address(config: Config, has_trainer: bool) -> str | None:
    """The variable alone does not move a run that would fit in one process."""
    is_small = (
        not _has_rank_processes(config, has_trainer)
        and config.rollout.engines == 1
        and config.rollout.backend == "native"
    )
    names_gpus = any(_named_gpus(config).values())
    return config.cluster.address or (None if is_small or names_gpus else os.environ.get("RAY_ADDRESS"))


def _has_rank_processes(config: Config, has_trainer: bool) -> bool:
    return has_trainer and not fits_one_process(config.train)


def refuse_named_gpus(config: Config) -> None:
    for key, gpus in _named_gpus(config).items():
        if gpus:
            raise InputError(f"{key} names this machine's GPUs, but a cluster deals them out. Remove it.")


def plan_on_cluster(
    config: Config, cluster: Cluster, has_transport: HasTransport, has_trainer: bool
) -> Layout:
    if config.model.device == "cuda" and not cluster.has_gpus:
        raise InputError('model.device is "cuda", but the cluster has no GPU. Set it to "cpu" or "auto".')
    on_gpus = config.model.device != "cpu" and cluster.has_gpus
    device, width = torch.device("cuda" if on_gpus else "cpu"), _gpus_per_engine(config) * on_gpus
    ranks, engines = config.train.ranks * has_trainer, _launched_engines(config, has_trainer)

    needs = {
        "trainer": Need(ranks, int(on_gpus), f"train.ranks is {ranks}"),
        "rollout": Need(engines, width, f"rollout.engines is {engines}"),
        "evaluation": Need(int(_is_dedicated(config, has_trainer)), width, 'eval.mode is "dedicated"'),
    }
    if shared := bool(config.rollout.take_turns and ranks and engines):
        settings = f"{needs.pop('trainer').settings} and {needs['rollout'].settings}"
        needs["rollout"] = Need(max(engines, -(-ranks // max(width, 1))), width, settings)
    hosts = cluster.reserve({role: need for role, need in needs.items() if need.hosts})

    trainer = _slots(hosts.get("rollout" if shared else "trainer", []), int(on_gpus))[:ranks]
    slots = _slots(hosts.get("rollout", []), width)[:engines]
    return Layout(
        device,
        hardware.choose_dtype(config.model, device),
        trainer,
        trainer_is_here=False,
        rollout=Site(slots, _choose_transport(config, trainer, slots, has_transport)),
        evaluation=Site(_slots(hosts["evaluation"], width)) if "evaluation" in hosts else None,
        take_turns=config.rollout.take_turns,
        cluster=cluster,
    )


def _slots(hosts: Sequence[Host], width: int) -> tuple[Slot, ...]:
    if not width:
        return tuple(map(Slot, hosts))
    return tuple(Slot(host, gpus) for host in hosts for gpus in _runs(range(len(host.place.gpus)), width))


def plan_on_machine(config: Config, premises: Premises, has_trainer: bool) -> Layout:
    device, rollout, everything = premises.device, config.rollout, list(range(premises.gpus))
    for key, gpus in _named_gpus(config).items():
        _check_named(key, gpus, len(everything))

    ranks = config.train.ranks * has_trainer
    ours = _trainer_gpus(config, ranks, device, everything)
    is_apart = _has_rank_processes(config, has_trainer)
    trainer_is_here = has_trainer and not is_apart
    if trainer_is_here and ours:
        device = torch.device("cuda", ours[0])
    machine = premises.open_host(None if is_apart else device.index)
    trainer = tuple(Slot(machine, (gpu,)) for gpu in ours) or (Slot(machine),) * ranks

    width = _gpus_per_engine(config) if everything else 0

    def deal(key: str, gpus: Sequence[int], count: int) -> tuple[Slot, ...]:
        homes = _homes(key, list(gpus), width) if count else []
        return tuple(Slot(machine, home) for home in itertools.islice(itertools.cycle(homes), count))

    evaluation, taken = None, set(ours)
    if config.eval and _is_dedicated(config, has_trainer):
        named = config.eval.gpus
        count = max(1, len(named) // max(width, 1))
        evaluation = Site(deal("eval.gpus", named or list(dict.fromkeys(ours + everything)), count))
        taken |= {gpu for slot in evaluation.slots for gpu in slot.gpus}

    is_plain = rollout.backend == "native" and not rollout.gpus and config.weights.transport == "auto"
    if not is_apart and rollout.engines == 1 and is_plain:
        site = Site((Slot(machine, (device.index,) if everything else ()),), embedded=True)
    else:
        if len(rollout.gpus) > rollout.engines * width:
            raise InputError(
                f"rollout.gpus lists {len(rollout.gpus)} GPUs, but rollout.engines is {rollout.engines}. "
                f"An engine uses {width}, so raise rollout.engines."
            )
        spare = [gpu for gpu in everything if gpu not in taken]
        if len(spare) < width or rollout.take_turns:
            spare = list(dict.fromkeys(ours + spare))
        slots = deal("rollout.gpus", rollout.gpus or spare, _launched_engines(config, has_trainer))
        site = Site(slots, _choose_transport(config, trainer, slots, premises.has_transport))
    dtype = hardware.choose_dtype(config.model, device)
    return Layout(device, dtype, trainer, trainer_is_here, site, evaluation, rollout.take_turns)


def _trainer_gpus(config: Config, ranks: int, device: torch.device, everything: list[int]) -> list[int]:
    if not ranks or not everything:
        return []
    if config.train.gpus or ranks == 1:
        return list(config.train.gpus or [device.index])
    if ranks > len(everything):
        raise InputError(
            f"train.ranks is {ranks}, but this machine has {_count(len(everything))}. "
            "Lower it, or set cluster.address to train on several machines."
        )
    return everything[:ranks]


def _homes(key: str, gpus: list[int], width: int) -> list[tuple[int, ...]]:
    if len(gpus) < width:
        raise InputError(
            f"sglang.args asks for {_count(width)} for each engine, but {_count(len(gpus))} can be had. "
            f"Lower its parallel sizes, list more in {key}, or set cluster.address."
        )
    return _runs(gpus, width) if width else [()]


def _runs(gpus: Sequence[int], width: int) -> list[tuple[int, ...]]:
    return [tuple(gpus[start : start + width]) for start in range(0, len(gpus) - width + 1, width)]


def _count(gpus: int) -> str:
    return f"{gpus} GPU{'s' * (gpus != 1)}"


def _named_gpus(config: Config) -> dict[str, tuple[int, ...]]:
    held_out = config.eval.gpus if config.eval else ()
    return {"train.gpus": config.train.gpus, "rollout.gpus": config.rollout.gpus, "eval.gpus": held_out}


def _check_named(key: str, gpus: tuple[int, ...], count: int) -> None:
    if gpus and not count:
        raise InputError(f"{key} is set, but this run is on the CPU. Remove it, or check model.device.")
    if gpus and max(gpus) >= count:
        raise InputError(f"{key} holds {max(gpus)}, but the GPUs that PyTorch sees are 0 to {count - 1}.")


def _is_dedicated(config: Config, has_trainer: bool) -> bool:
    return bool(has_trainer and config.eval and config.eval.mode == "dedicated" and config.rolls_out)


def _launched_engines(config: Config, has_trainer: bool) -> int:
    return 0 if config.sglang.urls or (has_trainer and not config.rolls_out) else config.rollout.engines


def _gpus_per_engine(config: Config) -> int:
    return config.sglang.gpus_per_engine if config.rollout.backend == "sglang" else 1


def fit_to_model(layout: Layout, config: Config, shape: Architecture) -> Layout:
    """Some of SGLang's loaders silently drop a weight whose partner came in another bucket.

    Where its layout is unknown, no proof would show that, so it reads whole folders as it does at its start.
    """
    layout = replace(layout, sent_bytes=shape.adapter_parameters * layout.dtype.itemsize)
    is_unknown = config.rollout.backend == "sglang" and not isinstance(shape, DecoderArchitecture)
    if not is_unknown or not layout.rollout.transport:
        return layout
    if config.weights.transport == "broadcast":
        raise InputError(
            'weights.transport is "broadcast", which cannot be proved for this model on SGLang. '
            'Set it to "auto".'
        )
    return replace(layout, rollout=replace(layout.rollout, transport="disk-delta"))


def _choose_transport(
    config: Config, ranks: Sequence[Slot], engines: Sequence[Slot], has_transport: HasTransport
) -> TransportName | None:
    if not ranks or not config.rolls_out:
        return None
    usable, wanted = _fastest_first(config, ranks, engines, has_transport), config.weights.transport
    if wanted == "auto":
        return usable[0]
    if wanted not in usable:
        # Only SGLang ever lacks broadcasts.
        fault = "carries no adapter to SGLang" if wanted == "broadcast" else _TRANSPORT_NEEDS[wanted]
        raise InputError(
            f'weights.transport is "{wanted}", which {fault}. '
            f'Set it to "auto", or to one of: {", ".join(usable)}.'
        )
    return wanted


def _fastest_first(
    config: Config, ranks: Sequence[Slot], engines: Sequence[Slot], has_transport: HasTransport
) -> list[TransportName]:
    if config.rollout.backend == "sglang":
        if config.lora:  # SGLang takes an adapter only from a folder or a pickle.
            return ["disk-delta"]
        # A server that we did not place may have no route to the trainer.
        can_broadcast = engines and config.sglang.parallelism.takes_broadcasts
        return ["broadcast", "disk-delta"] if can_broadcast else ["disk-delta", "broadcast"]
    senders, receivers = {slot.place for slot in ranks}, {slot.place for slot in engines}
    places = senders | receivers
    nearby: list[TransportName] = []
    if len(places) == 1 and ranks[0].gpus and has_transport("cuda-ipc"):
        nearby.append("cuda-ipc")
    if len({place.address for place in places}) == 1 and has_transport("shared-memory"):
        nearby.append("shared-memory")
    has_nccl = ranks[0].gpus and len(senders) == len(ranks) and senders.isdisjoint(receivers)
    direct: list[TransportName] = ["p2p", "broadcast"]
    return [*(direct + nearby if has_nccl else nearby + direct), "disk", "disk-delta"]
