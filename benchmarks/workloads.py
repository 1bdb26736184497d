"""Random models of real shapes, and a reward that trains every group."""

import dataclasses
import json
import os
import random
import zlib
from pathlib import Path

STEP_CONFIG = Path(__file__).with_name("step.toml")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_0_6B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}
QWEN3_8B = QWEN3_0_6B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B = QWEN3_0_6B | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


def save_random_qwen3(folder, tokenizer_name, shape=QWEN3_0_6B):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        family = "qwen3_moe" if "num_experts" in shape else "qwen3"
        config = AutoConfig.for_model(family, **shape, eos_token_id=tokenizer.eos_token_id)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.cuda.empty_cache()
    return tokenizer


def random_decoder(shape, context_tokens, dtype, device, precision=None):
    """Made on its device, since a large one takes longer to save and load than to measure."""
    import torch
    from transformers import Qwen3Config

    from milepost.kernels import select_kernels
    from milepost.kernels.formats import FORMATS
    from milepost.models import Decoder
    from milepost.models.families import read_architecture
    from milepost.models.quantisation.plan import Quantisation

    config = Qwen3Config(**shape | {"max_position_embeddings": context_tokens})
    architecture, kernels = read_architecture(config), select_kernels(device)
    if precision:
        stacks = Decoder(architecture, kernels, dtype, device, allocate=False).stacks()
        plan = Quantisation(FORMATS[precision], frozenset(stacks), in_training=True)
        architecture = dataclasses.replace(architecture, quantisation=plan)
    model = Decoder(architecture, kernels, dtype, device)
    torch.manual_seed(0)
    for weight in model.named_weights().values():
        weight.normal_(std=0.02) if weight.ndim > 1 else weight.fill_(1)
    return model


def write_random_prompts(path, tokenizer, count, tokens):
    """Unrelated prompts of exactly this many tokens."""
    words = [
        word
        for word in (tokenizer.decode([n]) for n in range(1000, 3000))
        if word[0] == " " and word[1:].isalpha()
    ]
    rng = random.Random(0)
    prompts = ["".join(rng.choices(words, k=tokens)) for _ in range(count)]
    assert {len(ids) for ids in tokenizer(prompts)["input_ids"]} == {tokens}
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def write_step_workload(folder, tokenizer_name, prompts, tokens=512, shape=QWEN3_0_6B):
    """Returns the overrides that name its model and data."""
    tokenizer = save_random_qwen3(folder / "model", tokenizer_name, shape)
    write_random_prompts(folder / "prompts.jsonl", tokenizer, prompts, tokens)
    return [f"model.path={folder / 'model'}", f"data.path={folder / 'prompts.jsonl'}"]


def agent_overrides(agent, turn_tokens, context_tokens):
    return [
        f"task.agent={Path(__file__).with_name('agents.py')}:{agent}",
        "data.apply_chat_template=true",
        f"rollout.max_new_tokens={turn_tokens}",
        f"rollout.max_context_tokens={context_tokens}",
    ]


def random_reward(episode):
    return zlib.crc32(episode.text.encode()) / 2**32


def announcing_reward(episode):
    """Tells `benchmarks.start` that a reply has been drawn."""
    Path(os.environ["FIRST_REPLY"]).touch()
    return random_reward(episode)
