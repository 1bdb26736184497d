import pytest

from milepost.checkpoints.changes import forbidden_changes
from milepost.config import load_config
from milepost.config.keys import KEYS

SETTINGS = {"model": {"path": "org/name"}, "data": {"path": "/a.csv"}, "task": {"reward": "/code/t.py:f"}}
CONFIG = load_config(SETTINGS)

FREE = {
    "distill": "timeout_s",
    "diffusion": "samples_per_pass eval_steps",
    "run": "dir steps saved_episodes save_routes save_images trackers",
    "model": "device",
    "task": "reward_timeout_s reward_workers episode_timeout_s",
    "sandbox": "provider image command_timeout_s memory_mib max_processes max_output_bytes",
    "rollout": "backend take_turns engines gpus engine_timeout_s max_running_requests kv_cache_tokens",
    "schedule": "max_refused_groups",
    "train": "ranks replicas sequence_ranks gpus rank_timeout_s tokens_per_microbatch recompute_activations "
    "share_prefixes expert_ranks optimizer_state paused_state scratch_dir "
    "backend pipeline_ranks tensor_ranks transformer_engine",
    "weights": "transport bucket_mib dir",
    "sglang": "command args urls router_command",
    "cluster": "address wait_s",
    "checkpoint": "every keep",
    "eval": "data every mode samples_per_prompt temperature pass_reward timeout_s gpus function command",
}
FIXED = {
    "run": "seed",
    "model": "path precision keep_bf16 fp8_gradients exact_logprobs trust_remote_code image_args",
    "data": "path prompt_key label_key image_key apply_chat_template chat_template_args",
    "task": "reward group_reward agent source max_turns max_episode_tokens on_limit limit_penalty",
    "rollout": "precision prompts_per_step samples_per_prompt max_new_tokens max_context_tokens temperature "
    "top_p top_k stop_token_ids stop_strings kv_on_update replay",
    "schedule": "max_staleness on_stale replace_flat_groups buffer",
    "algorithm": "name advantage scale_advantages loss average clip_low clip_high kl_coef kl_estimator "
    "entropy_coef length_penalty length_penalty_share correction correction_limit "
    "discount gae_lambda critic_lr",
    "train": "lr warmup_steps lr_schedule betas weight_decay max_grad_norm updates_per_step "
    "replay_routing freeze_experts optimizer_moments",
    "distill": "teacher teacher_key coef over top_k",
    "lora": "rank alpha targets",
    "diffusion": "height_px width_px frames steps window noise_level guidance negative_prompt "
    "max_prompt_tokens keep_fp32 nft_beta nft_decay prompt_dropout",
}


def keys(table):
    return {f"{section}.{name}" for section, names in table.items() for name in names.split()}


def changes_since(config, *overrides):
    return forbidden_changes(config.model_dump(mode="json"), load_config(config, overrides), ())


def test_every_setting_is_free_or_fixed_on_purpose():
    assert keys(FREE) | keys(FIXED) == set(KEYS)
    saved = {}
    for section, name in (key.split(".") for key in KEYS):
        saved.setdefault(section, {})[name] = "something else"
    assert {line.split()[0] for line in forbidden_changes(saved, CONFIG, ())} == keys(FIXED)


def test_settings_that_json_has_no_type_for_equal_themselves():
    config = load_config(CONFIG, ["data.chat_template_args.day=2024-01-02", "rollout.stop_token_ids=[3, 4]"])
    assert changes_since(config) == []
    assert forbidden_changes(config.model_dump(exclude_none=True), config, ()) == []


def test_a_setting_that_the_saved_config_lacks_counts_as_its_default():
    assert forbidden_changes(SETTINGS, CONFIG, ()) == []
    changed = load_config(CONFIG, ["run.seed=1"])
    assert forbidden_changes(SETTINGS, changed, ()) == ["run.seed was 0, and is now 1"]


def test_a_saved_setting_that_this_version_lacks_is_not_ignored():
    (line,) = forbidden_changes(SETTINGS | {"later": {"size": 16}}, CONFIG, ())
    assert line.startswith("later.size was 16, and is not a setting")


@pytest.mark.parametrize("key", ["task.reward", "schedule.buffer"])
@pytest.mark.parametrize(
    ("code", "allowed"), [("/moved/t.py:f", True), ("/code/u.py:f", False), ("/code/t.py:g", False)]
)
def test_code_may_move_but_not_be_another(key, code, allowed):
    config = load_config(CONFIG, [f"{key}=/code/t.py:f"])
    assert (changes_since(config, f"{key}={code}") == []) == allowed
