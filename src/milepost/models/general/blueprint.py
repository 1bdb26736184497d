"""From a config to transformers' modules, and the parts of those that Milepost must find."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights
from transformers.integrations import hub_kernels

LATENT_FAMILIES = ("deepseek_v3", "glm_moe_dsa")
_HUGE_ELEMENTS = 2**26


@dataclass(frozen=True)
class Blueprint:
    config: Any
    trusts_code: bool
    sees: bool = False
    """Whether it must be the whole model, where transformers also has a class for its text alone."""

    @property
    def loader(self) -> Any:
        is_causal = self.trusts_code or type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        return AutoModelForCausalLM if is_causal and not self.sees else AutoModelForImageTextToText

    def build(self, dtype: torch.dtype) -> Any:
        """On the CPU, with the random weights that transformers starts from."""
        config = copy.deepcopy(self.config)  # transformers writes the dtype into it.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # SDPA ignores that.
        modules = self.loader.from_config(
            config,
            dtype=dtype,
            trust_remote_code=self.trusts_code,
            attn_implementation="eager" if is_capped else None,
        )
        if config.model_type in LATENT_FAMILIES and not self.trusts_code:
            _norm_latents_as_configured(modules)
        return modules.eval()

    def hollow(self, dtype: torch.dtype) -> Any:
        """Its parameters have no storage. Its buffers do, since files hold only some of them."""
        with _hollow_parameters(), no_init_weights():
            modules = self.build(dtype)
        modules.tie_weights()
        precise = modules._keep_in_fp32_modules_strict or ()
        for name, buffer in modules.named_buffers():
            if buffer.is_floating_point() and any(re.search(pattern, name) for pattern in precise):
                buffer.data = buffer.float()
        for mixture in mixtures_of(modules).values():
            _keep_biases_precise(mixture)
        return modules


def body_name_of(modules: Any) -> str:
    """The child that holds all but the head. `base_model_prefix` is not always its name."""
    embedding = modules.get_input_embeddings()
    return str(next(name for name, child in modules.named_children() if embedding in child.modules()))


def text_decoder_of(modules: Any) -> Any:
    """The innermost model around the token embeddings. A vision tower, say, lies outside it."""
    embedding = modules.get_input_embeddings()
    around = [m for m in modules.modules() if isinstance(m, PreTrainedModel) and embedding in m.modules()]
    return around[-1]


def drop_other_modalities(modules: Any) -> None:
    """Removes what text never passes through."""
    if modules.config.get_text_config() is modules.config:
        return
    decoder, head = text_decoder_of(modules), modules.get_output_embeddings()
    for wrapper in _wrappers_of(modules):
        others = [
            n for n, child in wrapper.named_children() if child is not head and decoder not in child.modules()
        ]
        for name in others + [name for name, _ in wrapper.named_parameters(recurse=False)]:
            setattr(wrapper, name, None)


def drop_text(modules: Any) -> None:
    """Removes what images do not pass through on their way to the language model."""
    unused = (text_decoder_of(modules), modules.get_output_embeddings())
    for wrapper in _wrappers_of(modules):
        for name, child in list(wrapper.named_children()):
            if child in unused or "audio" in name:
                setattr(wrapper, name, None)


def _wrappers_of(modules: Any) -> list[nn.Module]:
    decoder = text_decoder_of(modules)
    return [module for module in modules.modules() if module is not decoder and decoder in module.modules()]


def blocks_of(modules: Any) -> list[nn.Module]:
    stacks = [child for child in text_decoder_of(modules).children() if isinstance(child, nn.ModuleList)]
    largest = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=())
    return [block for block in largest if not isinstance(block, nn.ModuleList)]


def mixtures_of(modules: Any) -> dict[int, nn.Module]:
    """By layer: the modules whose `experts` stack their weights, as transformers' own all do."""
    return {
        layer: module
        for layer, block in enumerate(blocks_of(modules))
        for module in block.modules()
        if isinstance(experts := getattr(module, "experts", None), nn.Module)
        and any(weight.ndim == 3 for weight in experts.parameters(recurse=False))
    }


def _norm_latents_as_configured(modules: Any) -> None:
    """As SGLang does. transformers 5.17 leaves their epsilon at 1e-6, where GLM-5's config has 1e-5."""
    for name, module in modules.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = modules.config.rms_norm_eps


def _keep_biases_precise(mixture: nn.Module) -> None:
    """Vectors with no gradient steer a router by less than bf16 can tell. FSDP casts no buffer."""
    for module in mixture.modules():
        for name, vector in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if (
                vector.is_floating_point()
                and not vector.requires_grad
                and vector.numel() == max(vector.shape, default=0)
            ):
                is_saved = name not in module._non_persistent_buffers_set
                delattr(module, name)
                values = torch.zeros(vector.shape, dtype=torch.float32) if vector.is_meta else vector.float()
                module.register_buffer(name, values, persistent=is_saved)


@contextmanager
def _hollow_parameters() -> Iterator[None]:
    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(hollow), _HugeTensorsHollow():
        yield


class _HugeTensorsHollow(TorchFunctionMode):
    """A parameter is made before it is registered, and one layer's experts can exceed a laptop's memory."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn):
            hollow = function(*arguments, **{**(keywords or {}), "device": "meta"})
            if hollow.ndim > 1 and hollow.numel() > _HUGE_ELEMENTS:
                return hollow
        return function(*arguments, **keywords or {})


@contextmanager
def reference_kernels(modules: Any) -> Iterator[None]:
    """transformers prefers other packages' kernels wherever they are installed, though they need a GPU."""
    sources = {sys.modules[type(module).__module__] for module in modules.modules()}
    with ExitStack() as stack:
        for source in sources:
            for name, function in list(vars(source).items()):
                if inspect.isfunction(function) and function.__code__.co_filename == hub_kernels.__file__:
                    setattr(source, name, inspect.unwrap(function))
                    stack.callback(setattr, source, name, function)
        yield
