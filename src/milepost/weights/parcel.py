"""The small message that tells an engine where a version's bytes are, and what they must be."""

import math
from typing import Annotated, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, Strict, field_validator, model_validator

TransportName = Literal["shared-memory", "cuda-ipc", "disk"]

STAMP_BYTES = 16
ALIGNMENT = 256
"""Every tensor starts at a multiple of this, so that its bytes can be viewed as any dtype."""

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class Entry(_Message):
    name: str
    dtype: str
    shape: Annotated[tuple[NonNegativeInt, ...], Strict(False)]
    offset: int = Field(ge=STAMP_BYTES, multiple_of=ALIGNMENT)
    checksum: int
    """Of the sender's own tensor, not of its copy in the buffer."""

    @field_validator("dtype")
    @classmethod
    def _check_dtype(cls, dtype: str) -> str:
        if dtype not in _DTYPES:
            raise ValueError(f"{dtype} is not a dtype")
        return dtype

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.torch_dtype.itemsize


class MemoryAddress(_Message):
    pid: int
    descriptor: int
    inode: int
    """The other two are reused, for any kind of file."""


class GpuAddress(_Message):
    device: NonNegativeInt
    handle: str = Field(pattern="^[0-9a-f]{128}$")


class FileAddress(_Message):
    path: str


Address = MemoryAddress | GpuAddress | FileAddress


class Parcel(_Message):
    format_version: Literal[1] = 1
    version: int
    transport: TransportName
    address: Address
    stamp: str
    """Random bytes, in hex. The buffer starts with them for as long as it holds this parcel."""
    manifest: Annotated[tuple[Entry, ...], Strict(False)]

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len({entry.name for entry in self.manifest}) < len(self.manifest):
            raise ValueError("the manifest repeats a name")
        return self
