"""Quantised models as others publish them: reading FP8 ones, and the config that describes ours."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from milepost.models.quantisation.elements import E4M3
from milepost.models.quantisation.formats import FORMATS, Format, Fp8

SECTION = "quantization_config"
_SCALES = "_scale_inv"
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
        tensor, scales = tensors[name], tensors.get(name + _SCALES)
        if scales is None and tensor.dtype == E4M3:
            raise ValueError(f"the weight {name} is in FP8, and {name + _SCALES} is missing")
        if scales is not None:
            fits = tensor.ndim > 1 and tensor.dtype == E4M3 and scales.is_floating_point()
            if not fits or scales.shape != (*tensor.shape[:-2], *fp8.fields(*tensor.shape[-2:])[1].shape):
                raise ValueError(f"{name + _SCALES} is not one scale for each block of an FP8 weight")
            fields = [field.reshape(-1, *field.shape[-2:]) for field in (tensor, scales.float())]
            yield name, fp8.unpack(fields, [tensor.shape[-2]]).view(tensor.shape)
        elif not (name.endswith(_SCALES) and name.removesuffix(_SCALES) in tensors):
            yield name, tensor


def section_of(kind: Format, unquantised: list[str]) -> dict[str, Any]:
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
