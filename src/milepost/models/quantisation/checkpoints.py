"""Quantised models as others publish them: reading FP8 ones, and the config that describes ours."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from milepost.kernels.elements import E4M3
from milepost.kernels.formats import FORMATS, Format, Fp8

SECTION = "quantization_config"
SCALES = "_scale_inv"
"""Follows the name of an FP8 matrix's codes."""
_EMBEDDING = "model.embed_tokens.weight"
_FLOATS = {"type": "float", "strategy": "group", "scale_dtype": "torch.uint8"}
_COMPRESSED_TENSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "int4": ("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group"}),
    "mxfp8": ("mxfp8-quantized", _FLOATS | {"num_bits": 8}),
    "mxfp4": ("mxfp4-pack-quantized", _FLOATS | {"num_bits": 4}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        _FLOATS | {"num_bits": 4, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    ),
}


def is_block_fp8(section: Any) -> bool:
    return (
        isinstance(section, dict)
        and section.get("quant_method") == "fp8"
        and section.get("weight_block_size") == [Fp8.BLOCK] * 2
    )


def unpacked(tensors: Mapping[str, Tensor], wanted: Callable[[str], bool]) -> Iterator[tuple[str, Tensor]]:
    """An FP8 checkpoint's tensors, with each matrix's codes and scales as their product in fp32."""
    fp8 = FORMATS["fp8"]
    for name in filter(wanted, tensors):
        tensor, scales = tensors[name], tensors.get(name + SCALES)
        if scales is None and tensor.dtype == E4M3:
            raise ValueError(f"the weight {name} is in FP8, and {name + SCALES} is missing")
        if scales is not None:
            fits = tensor.ndim > 1 and tensor.dtype == E4M3 and scales.is_floating_point()
            if not fits or scales.shape != (*tensor.shape[:-2], *fp8.fields(*tensor.shape[-2:])[1].shape):
                raise ValueError(f"{name + SCALES} is not one scale for each block of an FP8 weight")
            fields = [field.reshape(-1, *field.shape[-2:]) for field in (tensor, scales.float())]
            yield name, fp8.unpack(fields, [tensor.shape[-2]]).view(tensor.shape)
        elif not (name.endswith(SCALES) and name.removesuffix(SCALES) in tensors):
            yield name, tensor


def plain_among(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that are not a packed matrix's codes or scales."""
    packed = {name for kind in FORMATS.values() for name in _fields_among(tensors, kind)}
    return {name: tensor for name, tensor in tensors.items() if name not in packed}


def section_for(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """What a config says of these tensors, if any are packed. Their values are not read."""
    if not (kind := next((kind for kind in FORMATS.values() if _fields_among(tensors, kind)), None)):
        return None
    unquantised = {"lm_head"}  # Which has no tensor if it is tied.
    for name, tensor in plain_among(tensors).items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 2 and name != _EMBEDDING:
            unquantised.add(module)
        elif tensor.ndim == 3:  # A stack of experts, which readers know by another name than its files do.
            unquantised.add(f"{module.rpartition('.')[0]}.experts")
    return _section_of(kind, sorted(unquantised))


def _fields_among(tensors: Mapping[str, Tensor], kind: Format) -> list[str]:
    fields, found = kind.fields(1, kind.columns_multiple), list[str]()
    for module in {name.rpartition(".")[0] for name in tensors}:
        dtypes = {f"{module}.{field.name}": field.dtype for field in fields}
        if all(name in tensors and tensors[name].dtype == dtype for name, dtype in dtypes.items()):
            found += dtypes
    return found


def _section_of(kind: Format, unquantised: list[str]) -> dict[str, Any]:
    """A reader takes every linear module to be quantised, but for those that are named."""
    if kind.name == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [Fp8.BLOCK] * 2,
            "modules_to_not_convert": unquantised,
        }
    layout, numbers = _COMPRESSED_TENSORS[kind.name]
    numbers = numbers | {"group_size": kind.columns_multiple, "symmetric": True, "dynamic": False}
    # For NVFP4's inputs it has only a calibrated gain, and none for each token.
    inputs = numbers | {"dynamic": True} if kind.name == "mxfp8" else None
    group = {"targets": ["Linear"], "format": layout, "weights": numbers, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": unquantised,
    }
