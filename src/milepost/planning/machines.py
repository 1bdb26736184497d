"""The hardware that a plan is for."""

from typing import NamedTuple, Self

import torch

from milepost import hardware
from milepost.accelerators import gpu_of
from milepost.config import ModelConfig
from milepost.errors import InputError

GIB = 2**30
_MOST_GIB = 2**20


class _Card(NamedTuple):
    gib: float
    """What PyTorch can use, rounded down."""
    in_machine: int = 8
    is_amd: bool = False


_CARDS = {
    "L40S": _Card(44),
    "A100-40GB": _Card(39),
    "A100": _Card(79),
    "H100": _Card(79),
    "H200": _Card(139),
    "B200": _Card(178),
    "GB200": _Card(184, in_machine=4),
    "GB300": _Card(276, in_machine=4),
    "MI300X": _Card(191, is_amd=True),
}


class Machines(NamedTuple):
    """All are alike, and a cluster has as many as it needs."""

    name: str
    """Of a device."""
    device_bytes: int
    gpus: int
    """In each. With none, the device is the CPU."""
    host_bytes: int | None
    is_amd: bool = False
    server_gpus: int | None = None
    """Of each attached SGLang server."""

    @classmethod
    def of(
        cls,
        model: ModelConfig,
        gpu: str | None = None,
        machine_gpus: int | None = None,
        server_gpus: int | None = None,
        host_gib: float | None = None,
    ) -> Self:
        """From the command's options. Unless they name a GPU, the rest is as on this machine."""
        machines = cls._here(model) if gpu is None else cls._named(gpu, model)
        for option, count in {"--machine-gpus": machine_gpus, "--server-gpus": server_gpus}.items():
            if count is not None and not machines.gpus:
                raise InputError(f"{option} has no effect on a CPU. Name a GPU with --gpu, or remove it.")
            if count is not None and not 1 <= count <= 1024:
                raise InputError(f"{option} is {count}, but must be from 1 to 1024.")
        if host_gib is not None and not 0 < host_gib <= _MOST_GIB:
            raise InputError(f"--host-gib is {host_gib:g}, but must be above 0, and at most {_MOST_GIB}.")
        host_bytes = int(host_gib * GIB) if host_gib else machines.host_bytes
        return machines._replace(
            device_bytes=machines.device_bytes if machines.gpus else host_bytes or 0,
            gpus=machine_gpus or machines.gpus,
            host_bytes=host_bytes,
            server_gpus=server_gpus,
        )

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if self.gpus else torch.device("cpu")

    @classmethod
    def _here(cls, model: ModelConfig) -> Self:
        try:
            device = hardware.choose_device(model)
        except InputError as error:
            raise InputError(f"{error} To plan for another machine, name its GPU with --gpu.") from error
        host_bytes, gpu = hardware.free_bytes(torch.device("cpu")), gpu_of(device)
        if device.type == "cpu":
            return cls(gpu.name, host_bytes, 0, host_bytes)
        whole = torch.cuda.get_device_properties(device).total_memory  # Whatever runs on it now may end.
        return cls(gpu.name, whole, torch.cuda.device_count(), host_bytes, gpu.is_amd)

    @classmethod
    def _named(cls, gpu: str, model: ModelConfig) -> Self:
        if model.device == "cpu":
            raise InputError('--gpu names a GPU, but model.device is "cpu". Remove one of the two.')
        name = gpu.strip().upper()
        card = _CARDS.get(name) or _Card(_gib_in(name))
        if not 0 < card.gib <= _MOST_GIB:
            raise InputError(
                f"--gpu is {gpu!r}. Give its memory in GiB, such as 79, or one of: {', '.join(_CARDS)}."
            )
        return cls(name if name in _CARDS else "GPU", int(card.gib * GIB), card.in_machine, None, card.is_amd)


def _gib_in(text: str) -> float:
    try:
        return float(text.removesuffix("GIB"))
    except ValueError:
        return 0
