"""Whether each trainer's machine has room for the state that leaves the device."""

import gc
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from milepost.config import TrainConfig
from milepost.errors import InputError
from milepost.models.shard_files import FILE_BYTES
from milepost.runtime.disks import Disk
from milepost.runtime.workers import LOOPBACK, Host, Slot
from milepost.trainers.streaming.footprint import Footprint


class Offload(NamedTuple):
    """Of each rank of one run."""

    train: TrainConfig
    footprint: Footprint


def host_bytes(footprints: Sequence[Footprint]) -> int:
    _, in_memory, on_disk = map(sum, zip(*footprints, strict=True))
    return in_memory + min(FILE_BYTES, in_memory + on_disk)  # A checkpoint passes through a file at a time.


def check_optimizer_room(runs: Sequence[Offload], slots: Sequence[Slot]) -> None:
    if not _settings(runs, "host", "disk"):
        return
    gc.collect()  # An earlier run in this process may still hold its stores.
    ranks = Counter(slot.place.address for slot in slots)
    for address, host in {slot.place.address: slot.host for slot in slots}.items():
        machine = "this machine" if address == LOOPBACK else f"the machine {address}"
        _check_memory(runs, host, ranks[address], machine)
        _check_disks(runs, host, ranks[address], machine)


def smaller_state(runs: Sequence[Offload], on_gpu: bool) -> list[str]:
    """The remedies for a full device that are left."""
    configs = [run.train for run in runs]
    if any(config.optimizer_state == "device" for config in configs) and on_gpu:
        return ['set train.optimizer_state to "host" or "disk"']
    if any(config.optimizer_state != "disk" for config in configs) and not on_gpu:
        return ['set train.optimizer_state to "disk"']
    return []


def _settings(runs: Sequence[Offload], *places: str) -> list[str]:
    """Those that send state to any of these."""
    keys = ("optimizer_state", "paused_state")
    return [f"train.{key}" for key in keys if any(getattr(run.train, key) in places for run in runs)]


def _check_memory(runs: Sequence[Offload], host: Host, ranks: int, machine: str) -> None:
    needed = ranks * host_bytes([run.footprint for run in runs])
    if needed <= (free := host.free_bytes(None)):
        return
    held = _settings(runs, "host")
    key = (held or _settings(runs, "disk"))[0]
    remedies = ["Free some memory", *(f'set {key} to "disk"' for key in held)]
    if held and any(run.train.optimizer_moments == "fp32" for run in runs):
        remedies.append('set train.optimizer_moments to "bf16"')
    raise InputError(
        f"{key}: the trainer needs {needed / 2**30:.1f} GiB of host memory, "
        f"and {machine} has {free / 2**30:.1f} GiB free. {', or '.join(remedies)}."
    )


def _check_disks(runs: Sequence[Offload], host: Host, ranks: int, machine: str) -> None:
    needed = Counter[str]()  # By mount, since adapters' folders may lie on one.
    for run in runs:
        if folder := run.train.scratch_dir:
            _check_usable(folder, disk := host.disk_under(folder), machine, _settings([run], "disk"))
            needed[disk.mount] += ranks * run.footprint.disk
            if needed[disk.mount] > disk.free_bytes:
                can_shrink = run.train.optimizer_moments == "fp32"
                shrink = ', or set train.optimizer_moments to "bf16"' * can_shrink
                raise InputError(
                    f"train.scratch_dir: the trainer needs {needed[disk.mount] / 2**30:.1f} GiB in "
                    f"{folder}, where {machine} has {disk.free_bytes / 2**30:.1f} GiB free. Free some space, "
                    f"or set train.scratch_dir to a folder on a larger disk{shrink}."
                )


def _check_usable(folder: Path, disk: Disk, machine: str, keys: Sequence[str]) -> None:
    if disk.refusal:
        raise InputError(
            f"train.scratch_dir: {folder} cannot be written to on {machine}: {disk.refusal}. "
            "Set train.scratch_dir to another folder."
        )
    if disk.is_memory:
        raise InputError(
            f"train.scratch_dir: {folder} lies in the RAM of {machine} ({disk.mount} is a "
            f"{disk.file_system}), so it would save no memory. Set train.scratch_dir to a folder on a local "
            f'disk, or {" and ".join(keys)} to "host".'
        )
