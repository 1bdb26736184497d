"""Calls and their results as bytes: JSON, followed by the raw bytes of any arrays and images.

Unlike a pickle, a message can name nothing but Milepost's own records, and functions marked `remote`.
"""

import dataclasses
import importlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel

from milepost.images import Image

F = TypeVar("F", bound=Callable[..., Any])
_LENGTH_BYTES = 8
_ALIGNMENT = 16
_SCALARS = frozenset([type(None), bool, int, float, str])
_remote: set[object] = set()


def remote(function: F) -> F:
    """Marks a function or method as one that another process may ask for."""
    _remote.add(function)
    return function


class _Blobs(bytearray):
    def __init__(self) -> None:
        self.images: dict[Image, tuple[int, int]] = {}
        """Where each lies. Every sample of a group holds the same."""
        self.arrays: dict[int, tuple[object, int]] = {}
        """Likewise, by identity. Each is kept alive, or another could take its place."""

    def add(self, data: bytes) -> tuple[int, int]:
        self.extend(bytes(-len(self) % _ALIGNMENT))
        self.extend(data)
        return len(self) - len(data), len(self)


def encode(value: object) -> bytes:
    blobs = _Blobs()
    header = json.dumps(_describe(value, blobs)).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)
    return b"".join([len(header).to_bytes(_LENGTH_BYTES), header, blobs])


def decode(message: bytearray) -> Any:
    """Its arrays are views of `message`."""
    end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES])
    return _build(json.loads(message[_LENGTH_BYTES:end]), memoryview(message)[end:])


def _describe(value: Any, blobs: _Blobs) -> Any:
    """A scalar stands for itself. Anything else is a list that starts with its kind."""

    def each(values: Any) -> list[Any]:
        return [_describe(item, blobs) for item in values]

    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray():
            if id(value) not in blobs.arrays:
                blobs.arrays[id(value)] = value, blobs.add(value.tobytes())[0]
            return ["array", value.dtype.str, value.shape, blobs.arrays[id(value)][1]]
        case Image():
            if value not in blobs.images:
                blobs.images[value] = blobs.add(value.data)
            return ["image", *blobs.images[value]]
        case torch.Tensor():
            return ["tensor", _describe(value.detach().cpu().numpy(), blobs)]
        case torch.dtype():
            return ["dtype", str(value).removeprefix("torch.")]
        case Path():
            return ["path", str(value)]
        case BaseModel():
            return ["model", _name_of(type(value)), value.model_dump_json()]
        case tuple() if hasattr(value, "_fields"):
            return ["record", _name_of(type(value)), each(value)]
        case _ if dataclasses.is_dataclass(value):
            fields = (getattr(value, field.name) for field in dataclasses.fields(value))
            return ["record", _name_of(type(value)), each(fields)]
        case list() if _SCALARS.issuperset(map(type, value)):  # Some have an entry for every token.
            return ["scalars", value]
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", each(value)]
        case dict():
            return ["dict", each(value), each(value.values())]
        case partial() if not value.keywords:
            return ["partial", each([value.func, *value.args])]
        case _ if callable(value) and value in _remote:
            return ["function", _name_of(value)]
    raise TypeError(f"{value!r} cannot be sent to another process")


def _build(described: Any, blobs: memoryview) -> Any:
    def each(values: list[Any]) -> list[Any]:
        return [_build(item, blobs) for item in values]

    match described:
        case ["array", dtype, shape, offset]:
            return np.frombuffer(blobs, dtype, int(np.prod(shape)), offset).reshape(shape)
        case ["image", start, end]:
            return Image.from_bytes(bytes(blobs[start:end]))
        case ["tensor", array]:
            return torch.from_numpy(_build(array, blobs))
        case ["dtype", name] if isinstance(dtype := getattr(torch, name), torch.dtype):
            return dtype
        case ["path", path]:
            return Path(path)
        case ["model", name, content] if issubclass(kind := _find(name), BaseModel):
            return kind.model_validate_json(content)
        case ["record", name, fields] if hasattr(kind := _find(name), "_fields") or dataclasses.is_dataclass(
            kind
        ):
            return kind(*each(fields))
        case ["scalars", list(items)]:
            return items
        case ["list", items]:
            return each(items)
        case ["tuple", items]:
            return tuple(each(items))
        case ["dict", keys, values]:
            return dict(zip(each(keys), each(values), strict=True))
        case ["partial", [function, *arguments]]:
            return partial(_build(function, blobs), *each(arguments))
        case ["function", name] if (function := _find(name)) in _remote:
            return function
        case list() | dict():
            raise ValueError(f"a message may not hold {str(described)[:200]}")
    return described


def _name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def _find(name: str) -> Any:
    module, _, attribute = name.partition(":")
    found = importlib.import_module(module) if module.startswith("milepost.") and "__" not in name else None
    for part in attribute.split("."):
        found = getattr(found, part, None)
    if getattr(found, "__module__", None) != module:
        raise ValueError(f"a message may not name {name[:200]}")
    return found
