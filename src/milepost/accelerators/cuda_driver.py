"""The calls of CUDA's driver API that measure memory, and share it between processes. Any thread may call."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

_LAZY_ENABLE_PEER_ACCESS = 1


class DriverError(OSError):
    """The message names the call, and CUDA's error."""


class _IpcHandle(ctypes.Structure):
    # A structure, because it is passed by value and ctypes passes an array by pointer.
    _fields_ = (("reserved", c_ubyte * 64),)


def has_driver() -> bool:
    try:
        _call("cuInit", c_uint(0))
    except OSError:
        return False
    return True


def free_bytes(device: int) -> int:
    """In a context that ends at once. PyTorch would keep its own, and that memory, for good."""
    handle, context, available, total = c_int(), c_void_p(), c_size_t(), c_size_t()
    _call("cuInit", c_uint(0))
    _call("cuDeviceGet", byref(handle), c_int(device))
    _call("cuCtxCreate_v2", byref(context), c_uint(0), handle)
    try:
        _call("cuMemGetInfo_v2", byref(available), byref(total))
    finally:
        _call("cuCtxDestroy_v2", context)
    return available.value


def allocate(device: int, size: int) -> int:
    pointer = c_uint64()
    with _current_context(device):
        _call("cuMemAlloc_v2", byref(pointer), c_size_t(size))
    return pointer.value


def free(device: int, pointer: int) -> None:
    with _current_context(device):
        _call("cuCtxSynchronize")
        _call("cuMemFree_v2", c_uint64(pointer))


def export_handle(device: int, pointer: int) -> bytes:
    handle = _IpcHandle()
    with _current_context(device):
        _call("cuIpcGetMemHandle", byref(handle), c_uint64(pointer))
    return bytes(handle)


def open_handle(device: int, handle: bytes) -> int:
    """Fails in the process that exported the handle."""
    pointer, by_value = c_uint64(), _IpcHandle.from_buffer_copy(handle)
    with _current_context(device):
        _call("cuIpcOpenMemHandle_v2", byref(pointer), by_value, c_uint(_LAZY_ENABLE_PEER_ACCESS))
    return pointer.value


def close_handle(device: int, pointer: int) -> None:
    with _current_context(device):
        _call("cuCtxSynchronize")  # A queued copy may still read from the mapping.
        _call("cuIpcCloseMemHandle", c_uint64(pointer))


def allocation_size(device: int, pointer: int) -> int:
    """The bytes from the pointer to the end of its allocation."""
    base, size = c_uint64(), c_size_t()
    with _current_context(device):
        _call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(pointer))
    return base.value + size.value - pointer


@contextmanager
def _current_context(device: int) -> Iterator[None]:
    """A new thread has no context, and any other gets its own back."""
    _call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def _primary_context(device: int) -> c_void_p:
    """The context that PyTorch uses too. Like PyTorch, we keep it until the process ends."""
    handle, context = c_int(), c_void_p()
    _call("cuInit", c_uint(0))
    _call("cuDeviceGet", byref(handle), c_int(device))
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


def _call(function: str, *arguments: object) -> None:
    """The arguments must be ctypes values: a bare int would be cut to 32 bits."""
    if status := _library()[function](*arguments):
        name = c_char_p()
        known = _library().cuGetErrorName(c_int(status), byref(name)) == 0
        raise DriverError(f"{function} failed with {name.value.decode() if known and name.value else status}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
