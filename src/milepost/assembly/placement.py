"""Where each engine lives, and its share of the machine. Nothing here starts one."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from milepost import hardware
from milepost.config import Config
from milepost.errors import InputError
from milepost.weights import TransportName, transport_is_available

_PROCESS_BYTES = 2**30
"""What an engine process takes beside its weights and cache: its libraries' state and its graphs."""
_CACHE_SHARE_BESIDE_TRAINER = 0.45
"""Of the free memory. The rest is for the trainer's activations."""
_CACHE_SHARE_ALONE = 0.8


@dataclass(frozen=True)
class Site:
    """The engines of one fleet."""

    devices: tuple[torch.device, ...]
    transport: TransportName | None
    """None for the one engine inside this process."""


@dataclass(frozen=True)
class Layout:
    device: torch.device
    """This process's."""
    dtype: torch.dtype
    rollout: Site
    evaluation: Site | None
    has_trainer: bool

    @property
    def sites(self) -> list[Site]:
        return [site for site in (self.rollout, self.evaluation) if site]

    def resident_bytes(self, device: torch.device, weight_bytes: int) -> int:
        """What engines and transports take on a device, apart from the caches."""
        engines = sum(
            site.devices.count(device) * (weight_bytes + (_PROCESS_BYTES if site.transport else 0))
            for site in self.sites
        )
        return engines + (self.staging_bytes(weight_bytes) if device == self.device else 0)

    def staging_bytes(self, weight_bytes: int) -> int:
        """What transports take on this process's device, from the first update on."""
        staged_here = "cuda-ipc" if self.device.type == "cuda" else "shared-memory"
        return weight_bytes * sum(site.transport == staged_here for site in self.sites)

    def cache_bytes(self, weight_bytes: int, trainer_bytes: int) -> dict[torch.device, int]:
        """The most for each engine's cache. `trainer_bytes` are those that the trainer has yet to take."""
        engines = Counter(device for site in self.sites for device in site.devices)
        shares = {}
        for device, count in engines.items():
            free = hardware.free_bytes(device) - self.resident_bytes(device, weight_bytes)
            if device == self.device and self.has_trainer:
                shares[device] = int((free - trainer_bytes) * _CACHE_SHARE_BESIDE_TRAINER / count)
            else:
                shares[device] = int(free * _CACHE_SHARE_ALONE / count)
        return shares

    @contextmanager
    def sharing_cores(self) -> Iterator[int]:
        """Yields each process's threads. On a CPU all have as many, since a product's bits depend on that."""
        ours = torch.get_num_threads()
        processes = self.has_trainer + sum(len(site.devices) for site in self.sites if site.transport)
        share = max(1, ours // max(1, processes))
        if self.device.type == "cuda" or share == ours:
            yield share
            return
        torch.set_num_threads(share)
        try:
            yield share
        finally:
            torch.set_num_threads(ours)


def plan_layout(config: Config, *, has_trainer: bool) -> Layout:
    device, rollout = hardware.choose_device(config.model), config.rollout
    evaluation = None
    if has_trainer and config.eval and config.eval.mode == "dedicated":
        evaluation = _in_processes(config, device, _gpus("eval.gpus", config.eval.gpus, device) or [device])

    if rollout.engines == 1 and not rollout.gpus and config.weights.transport == "auto":
        site = Site((device,), None)
    else:
        if len(rollout.gpus) > rollout.engines:
            raise InputError(
                f"rollout.gpus lists {len(rollout.gpus)} GPUs, but rollout.engines is {rollout.engines}. "
                "An engine uses one GPU, so raise rollout.engines."
            )
        taken = [*[device] * has_trainer, *(evaluation.devices if evaluation else ())]
        homes = _gpus("rollout.gpus", rollout.gpus, device) or _spare_gpus(device, taken) or [device]
        site = _in_processes(config, device, [homes[n % len(homes)] for n in range(rollout.engines)])
    return Layout(device, hardware.choose_dtype(config.model, device), site, evaluation, has_trainer)


def _gpus(key: str, numbers: tuple[int, ...], ours: torch.device) -> list[torch.device]:
    if numbers and ours.type != "cuda":
        raise InputError(f"{key} is set, but this run is on the CPU. Remove it, or check model.device.")
    if numbers and max(numbers) >= (count := torch.cuda.device_count()):
        raise InputError(f"{key} holds {max(numbers)}, but the GPUs that PyTorch sees are 0 to {count - 1}.")
    return [torch.device("cuda", number) for number in numbers]


def _spare_gpus(ours: torch.device, taken: list[torch.device]) -> list[torch.device]:
    gpus = [torch.device("cuda", n) for n in range(torch.cuda.device_count())] if ours.type == "cuda" else []
    return [gpu for gpu in gpus if gpu not in taken]


def _in_processes(config: Config, ours: torch.device, devices: list[torch.device]) -> Site:
    fastest_first: list[TransportName] = ["cuda-ipc", "shared-memory", "disk"]
    usable = [name for name in fastest_first if transport_is_available(name)]
    if ours.type != "cuda" or set(devices) != {ours}:
        usable = [name for name in usable if name != "cuda-ipc"]
    wanted = config.weights.transport
    if wanted != "auto" and wanted not in usable:
        raise InputError(
            f'weights.transport is "{wanted}", but this run can use only {" or ".join(usable)}. Set it to '
            '"auto". Shared memory needs Linux, and CUDA IPC needs every engine on the trainer\'s GPU.'
        )
    return Site(tuple(devices), usable[0] if wanted == "auto" else wanted)
