"""Runs a Milepost config on TRL's GRPO trainer, with transformers' `generate`, and saves each step's time."""

import argparse
import json
import os
import runpy
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from milepost import hardware
from milepost.config import load_config
from milepost.data import read_examples


class StepClock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *args, **kwargs):
        self.began = self.now()

    def on_step_end(self, *args, **kwargs):
        self.seconds.append(self.now() - self.began)
        print(f"TRL step {len(self.seconds)}: {self.seconds[-1]:.2f} s", flush=True)

    def now(self):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


def as_trl_reward(spec, end_token):
    file, name = spec.rsplit(":", 1)
    function = runpy.run_path(file)[name]

    def reward(completions, completion_ids, answer, **_):
        texts = [reply if isinstance(reply, str) else reply[0]["content"] for reply in completions]
        return [
            function(
                SimpleNamespace(text=text, label=label, finish="stop" if ids[-1] == end_token else "length")
            )
            for text, ids, label in zip(texts, completion_ids, answer, strict=True)
        ]

    return reward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--sequences-per-microbatch", type=int, required=True)
    parser.add_argument("--bf16", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()

    config = load_config(arguments.config)
    on_cpu = hardware.choose_device(config.model).type == "cpu"
    rows = [
        {
            "prompt": e.messages if config.data.apply_chat_template else e.messages[0]["content"],
            "answer": e.label,
        }
        for e in read_examples(config.data.path).examples
    ]
    episodes = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    tokenizer, clock = AutoTokenizer.from_pretrained(config.model.path), StepClock()
    with tempfile.TemporaryDirectory() as scratch:
        settings = GRPOConfig(
            output_dir=scratch,
            max_steps=arguments.steps,
            learning_rate=config.train.lr,
            lr_scheduler_type="constant",
            num_generations=config.rollout.samples_per_prompt,
            max_completion_length=config.rollout.max_new_tokens,
            per_device_train_batch_size=arguments.sequences_per_microbatch,
            gradient_accumulation_steps=episodes // arguments.sequences_per_microbatch,
            gradient_checkpointing=False,
            bf16=arguments.bf16,
            use_cpu=on_cpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        # On a GPU, TRL gets its fastest form: bf16 weights with no fp32 masters.
        model = AutoModelForCausalLM.from_pretrained(
            config.model.path, dtype=torch.float32 if on_cpu else torch.bfloat16
        )
        reward = as_trl_reward(config.task.reward, tokenizer.eos_token_id)
        GRPOTrainer(
            model=model,
            reward_funcs=reward,
            args=settings,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[clock],
        ).train()
    arguments.output.write_text(json.dumps(clock.seconds))


if __name__ == "__main__":
    main()
