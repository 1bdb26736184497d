"""The bodies of the native engine's own routes for weights."""

from typing import Self

from pydantic import Field, model_validator

from milepost.engines.http.wire import Body, Natural
from milepost.weights import Parcel
from milepost.weights.groups import UpdateGroup
from milepost.weights.p2p import Arrival
from milepost.weights.shards import Piece, Spec


class ParcelsBody(Body):
    parcels: list[Parcel] = Field(min_length=1, fail_fast=True)

    @model_validator(mode="after")
    def _share_a_version(self) -> Self:
        if len({parcel.version for parcel in self.parcels}) > 1:
            raise ValueError("the parcels are of several versions")
        return self


class DeltaBody(Body):
    version: Natural
    folder: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")


class JoinBody(Body):
    group: UpdateGroup
    rank: Natural
    timeout_s: float = Field(gt=0)
    """For the other members, whenever it waits for them."""

    @model_validator(mode="after")
    def _is_a_receiver(self) -> Self:
        if not 0 < self.rank < self.group.size:
            raise ValueError(f"the rank must be from 1 to {self.group.size - 1}")
        return self


class LeaveBody(Body):
    group_name: str


class BroadcastBody(Body):
    version: Natural
    group_name: str
    buckets: list[list[Spec]] = Field(fail_fast=True)


class CommitBody(Body):
    version: Natural
    pieces: list[Piece] = Field(fail_fast=True)


class PeersBody(Body):
    version: Natural
    group_name: str
    arrivals: list[Arrival] = Field(fail_fast=True)
