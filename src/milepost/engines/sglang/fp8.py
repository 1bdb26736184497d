"""When SGLang can serve a model in FP8, and go on taking its weights."""

from collections.abc import Iterator

from milepost.config.sglang import SglangConfig
from milepost.kernels.formats import Fp8
from milepost.models import Architecture, Pretrained
from milepost.models.quantisation.plan import Stack

OR_NO_FP8 = "or remove the low precision."
REWRITING = (
    "SGLang rewrites FP8 weights for some kernels as it loads them, and an update would then fail or be "
    "misread. On Blackwell GPUs, add --fp8-gemm-backend triton and --moe-runner-backend triton to "
    "sglang.args. On Ampere GPUs, on ROCm with FNUZ or AITER, and on a CPU, remove the low precision."
)


def fp8_refusals(model: Pretrained, shape: Architecture, config: SglangConfig) -> Iterator[str]:
    """All that can be told before anything starts. Each is a whole message."""
    if model.is_fp8 and config.urls:
        yield (
            f"model.path: {model.name} is in FP8, so servers must start from a folder that the run writes. "
            "Remove sglang.urls, or use the model's bf16 release."
        )
    if not shape.quantisation:
        return
    sizes = config.parallelism
    if sizes.pipeline > 1 or sizes.attention_data > 1:
        yield (
            "sglang.args has --pp-size or --attn-dp-size, under which a server's FP8 codes and scales cannot "
            f"all be compared with the trainer's. Use --tp-size or more servers in its place, {OR_NO_FP8}"
        )
    for stack in sorted(shape.quantisation.stacks):
        yield from _split_blocks(stack, shape.key_heads, sizes.tensor, config.expert_ranks)


def _split_blocks(stack: Stack, key_heads: int, ranks: int, expert_ranks: int) -> Iterator[str]:
    """A block has one scale, so it cannot lie in two of the matrices that are fused, or on two ranks."""
    for module, rows in zip(stack.copies[0], stack.heights, strict=True):
        *_, owner, matrix = (part for part in module.split(".") if not part.isdecimal())
        parts = ranks // expert_ranks if owner == "experts" else ranks
        parts = min(parts, key_heads) if matrix in ("k_proj", "v_proj") else parts
        cut_side = rows if len(stack.heights) > 1 else stack.inputs
        need = f"SGLang needs whole blocks of {Fp8.BLOCK} for FP8, and {module} is {rows} x {stack.inputs}"
        keep = f'add "{owner}" to model.keep_bf16'
        if rows % Fp8.BLOCK or stack.inputs % Fp8.BLOCK:
            yield f'{need}. Set rollout.backend to "native", or {keep}.'
        elif cut_side % (Fp8.BLOCK * parts):
            deal = " or raise --ep-size" * (owner == "experts")
            yield f"{need}, cut into {parts}. Lower --tp-size{deal} in sglang.args, or {keep}."
