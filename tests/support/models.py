"""Small random models as Hugging Face folders, and our parts built on them."""

import asyncio

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from milepost.config import ModelConfig, RolloutConfig, TrainConfig
from milepost.engines import Request, Sampling
from milepost.engines.native import NativeEngine
from milepost.kernels import Segments, select_kernels
from milepost.models import Pretrained
from milepost.models.lora.targets import adapted
from milepost.models.model import as_preferred
from milepost.models.quantisation.selection import quantised
from milepost.trace import Sampled, Span, Trace
from milepost.trainers import DeviceTrainer, SavedState

CPU = torch.device("cpu")
BOS, EOS = 0, 1
VOCAB = 272
"""The tokenizer has 258 ids, so the head is padded, as real ones are."""
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{{ cue | default('>') }}"
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
MIXTURES = {
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "tie_word_embeddings": False},
    "granitemoe": {
        "num_local_experts": 6,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.22,
        "logits_scaling": 1.5,
    },
    "glm4_moe": _EXPERTS
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    | {"num_hidden_layers": 3, "attention_bias": True, "use_qk_norm": True, "tie_word_embeddings": False},
}
"""By family. GLM's has a dense layer, groups, a shared expert and a router bias."""
_LATENT = MIXTURES["glm4_moe"] | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "head_dim": 8}
_LATENT |= {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8}
LATENTS = {
    "deepseek_v3": _LATENT | {"v_head_dim": 16, "num_nextn_predict_layers": 0},
    "glm_moe_dsa": _LATENT
    | {"v_head_dim": 40, "num_hidden_layers": 4, "index_topk_pattern": "FSFS"}
    | {"index_topk": 12, "index_n_heads": 32, "index_head_dim": 16},
}


def byte_tokenizer(template=TEMPLATE, bos="<s>"):
    """One token per byte. It adds a BOS, and pads with its EOS."""
    pieces = [bos, "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token="</s>", pad_token="</s>", chat_template=template
    )


def save_model(folder, family="qwen3", seed=0, **settings):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SHAPE | (MIXTURES | LATENTS).get(family, {}) | settings)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Norms start at 1 and biases at 0, where mixing them up would not show.
        for parameter in model.state_dict().values():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load_reference(folder, device=CPU, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)


def load_decoder(folder, device=CPU, dtype=torch.float32, frozen_as=None, lora=None, **settings):
    pretrained = Pretrained(str(folder))
    shape = adapted(pretrained, pretrained.architecture, lora)
    shape = quantised(pretrained, shape, ModelConfig(path=str(folder), **settings), None)
    return pretrained.build(shape, select_kernels(device), dtype, device, True, frozen_as)


@torch.no_grad()
def all_logits(model, tokens, route=as_preferred):
    length, zero = np.int32([len(tokens)]), np.int32([0])
    attention = model.plan_attention(Segments(length, zero, zero, np.arange(len(tokens), dtype=np.int32), 1))
    ids = torch.tensor(tokens, device=model.device).long()
    positions = torch.arange(len(ids), device=model.device)
    hidden = model(ids, positions, attention, route=route)
    return model.kernels.product(hidden, model.head)


def make_trainer(
    folder, device=CPU, dtype=torch.float32, keep_reference=False, lora=None, precision="auto", **settings
):
    config = TrainConfig(**{"warmup_steps": 0} | settings)
    masters = load_decoder(
        folder,
        device,
        frozen_as=dtype if config.freeze_experts or lora else None,
        lora=lora,
        precision=precision,
    )
    return DeviceTrainer(masters, dtype, config, 100, keep_reference)


def save_state(trainer, folder):
    files = trainer.snapshot(whole_state=True, copy=False).write(folder)
    return SavedState(folder, list(files), trainer.position())


def make_engine(model, **settings):
    config = RolloutConfig(**{"max_running_requests": 32} | settings)
    return NativeEngine(model.copy(), config, byte_tokenizer().decode)


def random_tokens(rng, count, vocab=VOCAB):
    return rng.integers(2, vocab, count).astype(np.int32)


def request(prompt, seed=0, max_new_tokens=8, name=None, **sampling):
    prompt = np.asarray(prompt, dtype=np.int32)
    return Request(name or f"seed {seed}", prompt, seed, Sampling(max_new_tokens, **sampling))


def generate(engine, requests):
    async def together():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(together())


def sampled_span(tokens, parent, temperature=1.0, kept=None):
    zeros = np.zeros(len(tokens), dtype=np.int32)
    sampled = Sampled(zeros.astype(np.float32), zeros, zeros, temperature, kept)
    return Span(np.asarray(tokens, dtype=np.int32), parent, sampled)


def random_traces(rng, roots=3, longest=40, vocab=VOCAB):
    """Groups of episodes that share a prompt. Some episodes go on through tool results, and branch."""

    def tokens():
        return random_tokens(rng, rng.choice([1, rng.integers(1, longest)], p=[0.2, 0.8]), vocab)

    def leaves(parent, depth):
        span = sampled_span(tokens(), parent)
        branches = rng.integers(0, 3) if depth else 0
        return [leaf for _ in range(branches) for leaf in leaves(Span(tokens(), span), depth - 1)] or [span]

    prompts = [Span(tokens()) for _ in range(roots)]
    return [Trace(tuple(leaves(prompt, depth=2))) for prompt in prompts for _ in range(rng.integers(1, 4))]


def reference_logprobs(model, traces):
    """By transformers, one whole sequence at a time, in the trainer's order."""
    logprobs = []
    for span, sampled in (pair for trace in traces for pair in trace.sampled_spans()):
        ids = torch.tensor(np.concatenate([part.tokens for part in span.path()]), device=model.device).long()
        count = len(span.tokens)
        logits = model(ids[None, :-1], logits_to_keep=count).logits[0].float() / sampled.temperature
        logprobs.append(logits.log_softmax(-1).gather(1, ids[-count:, None])[:, 0])
    return torch.cat(logprobs).cpu()


@torch.no_grad()
def largest_gap(model, lines):
    """From what an engine recorded, for samples of one turn."""
    gaps = []
    for line in lines:
        first = line["loss_mask"].index(1)
        prompt = Span(torch.tensor(line["tokens"][:first]).int().numpy())
        logprobs = reference_logprobs(model, [Trace((sampled_span(line["tokens"][first:], prompt),))])
        gaps.append((logprobs - torch.tensor(line["logprobs"][first:])).abs().max().item())
    return max(gaps)


def weighted_loss(scores, inputs):
    return {"loss": (scores.logprobs * inputs["weights"]).sum()}


def named_gradients(trainer):
    """The optimizer's gradient sums under Hugging Face's names."""
    return trainer.model.named_views([gradient.clone() for gradient in trainer.optimizer.gradients])


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().to(actual.device).double()
    return ((actual - expected).norm() / expected.norm()).item()
