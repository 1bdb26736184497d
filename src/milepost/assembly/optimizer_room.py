"""Whether each trainer's machine has room for the state that leaves the device."""

import gc
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from milepost.assembly.plan import Plan
from milepost.assembly.rank_memory import rank_footprint, rank_host_bytes
from milepost.errors import InputError
from milepost.runtime.disks import Disk
from milepost.runtime.workers import LOOPBACK, Host


def check_optimizer_room(plans: Sequence[Plan]) -> None:
    if not _settings(plans, "host", "disk"):
        return
    gc.collect()  # An earlier run in this process may still hold its stores.
    slots = plans[0].layout.trainer
    ranks = Counter(slot.place.address for slot in slots)
    for address, host in {slot.place.address: slot.host for slot in slots}.items():
        machine = "this machine" if address == LOOPBACK else f"the machine {address}"
        _check_memory(plans, host, ranks[address], machine)
        _check_disks(plans, host, ranks[address], machine)


def smaller_state(plans: Sequence[Plan], on_gpu: bool) -> str:
    """The remedies for a full device that are left, to stand in a list of others."""
    configs = [plan.config.train for plan in plans]
    if any(config.optimizer_state == "device" for config in configs) and on_gpu:
        return 'set train.optimizer_state to "host" or "disk", '
    if any(config.optimizer_state != "disk" for config in configs) and not on_gpu:
        return 'set train.optimizer_state to "disk", '
    return ""


def _settings(plans: Sequence[Plan], *places: str) -> list[str]:
    """Those that send state to any of these."""
    keys = ("optimizer_state", "paused_state")
    return [f"train.{key}" for key in keys if any(getattr(p.train, key) in places for p in plans)]


def _check_memory(plans: Sequence[Plan], host: Host, ranks: int, machine: str) -> None:
    needed = ranks * rank_host_bytes([plan.outline for plan in plans])
    if needed <= (free := host.free_bytes(None)):
        return
    held = _settings(plans, "host")
    key = (held or _settings(plans, "disk"))[0]
    remedies = ["Free some memory", *(f'set {key} to "disk"' for key in held)]
    if held and any(plan.config.train.optimizer_moments == "fp32" for plan in plans):
        remedies.append('set train.optimizer_moments to "bf16"')
    raise InputError(
        f"{key}: the trainer needs {needed / 2**30:.1f} GiB of host memory, "
        f"and {machine} has {free / 2**30:.1f} GiB free. {', or '.join(remedies)}."
    )


def _check_disks(plans: Sequence[Plan], host: Host, ranks: int, machine: str) -> None:
    needed = Counter[str]()  # By mount, since adapters' folders may lie on one.
    for plan in plans:
        if folder := plan.train.scratch_dir:
            _check_usable(folder, disk := host.disk_under(folder), machine, _settings([plan], "disk"))
            needed[disk.mount] += ranks * rank_footprint([plan.outline]).disk
            if needed[disk.mount] > disk.free_bytes:
                can_shrink = plan.config.train.optimizer_moments == "fp32"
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
