"""What is streamed, and the room that it takes. It is known before any weights load."""

from typing import NamedTuple

from milepost.config import TrainConfig
from milepost.hardware import DTYPES
from milepost.trainers.streaming.buckets import bucket_size
from milepost.trainers.streaming.ring import SLOTS
from milepost.trainers.streaming.rounding import WORKING_BYTES
from milepost.trainers.streaming.stores import STAGING_BUFFERS


class Footprint(NamedTuple):
    """In bytes, of one optimizer's stores and buffers."""

    device: int = 0
    host: int = 0
    disk: int = 0


def is_streamed(config: TrainConfig) -> bool:
    return (config.optimizer_state, config.optimizer_moments) != ("device", "fp32")


def stores_masters(config: TrainConfig, is_cast: bool) -> bool:
    """Unless the model holds a cast of them, they are its parameters, and stay on its device."""
    return is_cast and config.optimizer_state != "device"


def footprint(parameters: int, config: TrainConfig, is_cast: bool) -> Footprint:
    if not is_streamed(config):
        return Footprint()
    each = 2 * DTYPES[config.optimizer_moments].itemsize + 4 * stores_masters(config, is_cast)
    bucket, stored = bucket_size(parameters), parameters * each
    ring = bucket * (SLOTS * each + WORKING_BYTES * (config.optimizer_moments == "bf16"))
    return {
        "device": Footprint(ring + stored),
        "host": Footprint(ring, stored),
        "disk": Footprint(ring, STAGING_BUFFERS * bucket * each, stored),
    }[config.optimizer_state]
