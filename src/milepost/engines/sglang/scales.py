"""What SGLang calls the scales of FP8 matrices."""

from collections.abc import Collection, Mapping
from typing import Any

from milepost.engines.sglang.layout import Parameter
from milepost.kernels.formats import Fp8
from milepost.models import Pretrained
from milepost.models.files import CONFIG, ModelFiles
from milepost.models.quantisation.checkpoints import SCALES

METHODS = ("fp8", "compressed-tensors")
"""Under which it may hold ours."""
_READ_AS_LLAMA = ("llama", "mistral")


def renames_scales(model: Pretrained) -> bool:
    """Llama's loader calls them as compressed-tensors does, and so drops those of a plain FP8 model."""
    return ModelFiles(model.name).read_json(CONFIG).get("model_type") in _READ_AS_LLAMA


def section_for_renamed_scales(plain: Mapping[str, Any]) -> dict[str, Any]:
    """The same blocks and the same kernels, in the terms under which that loader finds their place."""
    numbers = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": numbers | {"strategy": "block", "block_structure": [Fp8.BLOCK] * 2, "dynamic": False},
        "input_activations": numbers | {"strategy": "group", "group_size": Fp8.BLOCK, "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": plain["modules_to_not_convert"],
    }


def as_named_there(parameter: Parameter, is_renamed: bool, adapted: Collection[str]) -> Parameter:
    """An adapter wraps each of the `adapted` products, and lets only its weight and bias show through."""
    if not parameter.name.endswith(SCALES):
        return parameter
    *path, leaf = parameter.name.split(".")
    wrapped = ["base_layer"] if path[-1] in adapted else []
    return parameter._replace(name=".".join([*path, *wrapped, "weight_scale" if is_renamed else leaf]))
