"""Plain PyTorch in the place of SGLang's compiled FP8 products. It runs in SGLang's environment.

The products read the codes and scales that SGLang's own loaders left, anew at every call. Unlike a GPU's,
they do not round their inputs to FP8.
"""

from types import SimpleNamespace

import torch
from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import fp8
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_w8a8_fp8

BLOCK = 128


def install(as_on):
    """Loading goes on as on a "hopper" GPU, or as on an "mi300", for which SGLang rewrites the weights."""
    # On a CPU, these assert AMX and repack for it, or refuse.
    fp8._is_cpu = compressed_tensors._is_cpu = compressed_tensors_w8a8_fp8._is_cpu = False
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    fp8._is_fp8_fnuz = as_on == "mi300"
    for module in (fp8, compressed_tensors_w8a8_fp8):
        module.dispatch_w8a8_block_fp8_linear = lambda **_: linear
    fp8.Fp8MoEMethod.apply = experts


def multiplied_out(codes, scales, dtype):
    return (codes.float() * scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)).to(dtype)


def linear(input, weight, weight_scale, bias=None, **_):
    return torch.nn.functional.linear(input, multiplied_out(weight, weight_scale, input.dtype), bias)


def experts(method, layer, dispatch_output):
    states = dispatch_output.hidden_states
    plain = SimpleNamespace(
        num_experts=layer.num_experts,
        w13_weight=multiplied_out(layer.w13_weight, layer.w13_weight_scale_inv, states.dtype),
        w2_weight=multiplied_out(layer.w2_weight, layer.w2_weight_scale_inv, states.dtype),
    )
    output = moe_forward_native(plain, states, dispatch_output.topk_output, method.moe_runner_config)
    return StandardCombineInput(hidden_states=output)
