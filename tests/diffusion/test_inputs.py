"""What is read, and what is refused before anything is trained."""

import json
import shutil

import huggingface_hub.constants
import pytest

import milepost
from milepost import InputError
from milepost.config import load_config
from milepost.data import read_examples
from milepost.diffusion.coders import Coders
from milepost.diffusion.trace import caption_of
from milepost.planning import Planner
from milepost.runtime.machine import Machine
from tests.support.pipelines import (
    assert_same_weights,
    hub_folder,
    load_pipeline,
    write_config,
    write_sft_config,
)
from tests.support.runs import command, write_lines
from tests.support.runs import write_config as write_text_config


@pytest.fixture
def refuse(pipelines, tmp_path):
    def refuse(message, *settings, family="sd3", write=write_config):
        with pytest.raises(InputError, match=message):
            milepost.train(write(tmp_path, pipelines(family), family), settings)
        assert not (tmp_path / "runs").exists()

    return refuse


@pytest.fixture
def altered(pipelines, tmp_path):
    """Gives the setting for a copy of a family's pipeline, with some keys of one file changed."""

    def alter(file, family="sd3", **changes):
        path = shutil.copytree(pipelines(family), tmp_path / "model") / file
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return f"model.path={tmp_path / 'model'}"

    return alter


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        ("sd3", "height_px=18", "height_px is 18.*4 to 48 in steps of 4. Set it to 16 or 20"),
        ("sd3", "width_px=52", "width_px is 52.*Set it to 44 or 48"),
        ("sd3", "frames=5", "produces only 1"),
        ("qwen", "width_px=36", "Set it to 32 or 40"),
        ("qwen", "eval_steps=1", "too few for this scheduler"),
        ("wan", "frames=4", "frames is 4.*Set it to 3 or 5"),
        ("wan", "keep_fp32=['nrom']", "nrom.*no module.*patch_embedding"),
    ],
)
def test_what_a_model_cannot_produce_is_named(refuse, family, setting, message):
    refuse(message, f"diffusion.{setting}", family=family)


@pytest.mark.parametrize(
    ("file", "family", "changes", "message"),
    [
        (
            "model_index.json",
            "sd3",
            {"_class_name": "FluxPipeline"},
            "FluxPipeline.*StableDiffusion3Pipeline, Qwen",
        ),
        ("model_index.json", "sd3", {"vae": ["my_code", "AutoencoderKL"]}, "no other code is run"),
        ("model_index.json", "sd3", {"vae": ["diffusers", "AutoencoderTiny"]}, "needs AutoencoderKL"),
        ("model_index.json", "sd3", {"scheduler": ["diffusers", "DDIMScheduler"]}, "scheduler is DDIM"),
        (
            "model_index.json",
            "wan",
            {"transformer_2": ["diffusers", "WanTransformer3DModel"]},
            "two transformers",
        ),
        ("scheduler/scheduler_config.json", "sd3", {"stochastic_sampling": True}, "without invert_sigmas"),
        ("transformer/config.json", "qwen", {"guidance_embeds": True}, "guidance_embeds"),
        ("transformer/config.json", "sd3", {"num_layers": "two"}, "describes no SD3Transformer2DModel"),
    ],
)
def test_an_unsupported_pipeline_is_named(refuse, altered, file, family, changes, message):
    refuse(message, altered(file, family, **changes), family=family)


@pytest.mark.parametrize(
    ("file", "changes"),
    [("transformer/config.json", {"num_layers": 3}), ("vae/config.json", {"layers_per_block": 2})],
)
def test_a_part_is_never_left_with_random_weights(train, altered, file, changes):
    with pytest.raises(InputError, match=r"model\.path: cannot use"):
        train("run", altered(file, **changes))


def test_a_text_encoder_is_never_left_with_random_weights(train, altered):
    with pytest.raises(InputError, match=r"text_encoder_3.*missing"):
        train("run", altered("text_encoder_3/config.json", num_layers=2))


def test_each_kind_of_model_is_told_of_the_others_section(refuse, pipelines, tiny, tmp_path):
    refuse(r"no model_index\.json.*remove \[diffusion\]", f"model.path={tiny}")
    with pytest.raises(InputError, match=r"diffusion pipeline.*Add \[diffusion\]"):
        milepost.train(write_text_config(tmp_path, pipelines("sd3"), ["a"]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["rollout.temperature=0.5", "train.backend=megatron"],
            "temperature and train.backend have no effect",
        ),
        (["algorithm.name=nft", "diffusion.noise_level=0.5"], 'noise_level has no effect.*under "nft"'),
        (["algorithm.name=ppo"], 'give "flow_grpo", "nft" or "sft"'),
        (["algorithm.loss=gspo"], 'Leave it out, or give "file.py:function"'),
        (["algorithm.advantage=gae"], "one of grpo, rloo, or"),
        (["algorithm.advantage=median"], "one of grpo, rloo, or"),
        (["algorithm.name=sft", "algorithm.advantage=median"], "advantage has no effect"),
        (["model.precision=fp8"], "bf16"),
        (["task.reward=math"], "scores text"),
        (["diffusion.window=[2, 4]"], "at most diffusion.steps, which is 3"),
        (["diffusion.guidance=1.0", "diffusion.negative_prompt=blur"], "negative_prompt has no effect"),
        (["algorithm.name=nft", "algorithm.loss=a.py:f", "diffusion.nft_beta=0.1"], "nft_beta has no effect"),
        (["task.group_reward=jpeg"], "Give it as task.reward"),
        (["rollout.prompts_per_step=1000000000"], "trajectories that this run holds"),
        (["lora.targets=['q_proj']"], "matches nothing.*to_q.*to_out.0"),
        (["rollout.samples_per_prompt=1"], "nothing to be compared with"),
    ],
)
def test_a_setting_without_an_effect_is_refused(refuse, settings, message):
    refuse(message, *settings)


def test_the_algorithm_and_the_section_imply_each_other_and_set_the_rate():
    plain = {"model": {"path": "a/b"}, "data": {"path": "c"}, "task": {"reward": "jpeg"}}
    named, with_section = (
        load_config(plain, ["algorithm.name=nft"]),
        load_config(plain | {"diffusion": {}, "lora": {}}),
    )
    assert (named.diffusion.steps, named.train.lr) == (10, 1e-5)
    assert (with_section.algorithm.name, with_section.train.lr) == ("flow_grpo", 3e-4)
    with pytest.raises(InputError, match=r"Add \[diffusion\]"):
        load_config(plain)
    with pytest.raises(InputError, match="for language models"):
        Planner({"": named})
    with pytest.raises(InputError, match="cannot be used with a Workbench"):
        milepost.Workbench(named)


def test_a_model_that_does_not_fit_is_refused(refuse, monkeypatch):
    monkeypatch.setattr(Machine, "free_bytes", lambda *_: 10**5)
    refuse(r"for its weights and optimizer.*add \[lora\]")


def test_an_unreadable_image_is_named_with_its_row(refuse):
    def write_damaged(folder, *rest):
        config = write_sft_config(folder, *rest)
        (folder / "two red dogs-0.png").write_bytes((folder / "a cat-0.png").read_bytes()[:200])
        return config

    refuse(
        r"shown\.jsonl: line 2: .*dogs-0\.png: an image is damaged.*remove its row\.$", write=write_damaged
    )


def test_a_row_needs_an_image_for_each_frame(refuse, tmp_path):
    refuse(
        "line 1: the row has 3 images, but a sample has 5",
        "diffusion.frames=5",
        family="wan",
        write=write_sft_config,
    )
    rows = write_lines(tmp_path / "bare.jsonl", [{"text": "a cat"}])
    refuse("line 1: .*this row has none", f"data.path={rows}", write=write_sft_config)


def test_a_conversation_is_no_prompt(refuse, tmp_path):
    messages = [{"role": "system", "content": "Draw."}, {"role": "user", "content": "a cat"}]
    refuse(
        "line 1: .*one text", f"data.path={write_lines(tmp_path / 'chat.jsonl', [{'messages': messages}])}"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '"Rain", a sign\n\n[1] cat, oils\n'),
        ("a.txt", '\ufeff"Rain", a sign \r\n[1] cat, oils'),
        ("a.txt", 'Prompt\n"Rain", a sign\n[1] cat, oils'),
        ("a.csv", 'caption,source\n"""Rain"", a sign",x\n"[1] cat, oils",y'),
    ],
)
def test_prompts_come_as_lines_or_as_a_table(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    examples = read_examples(tmp_path / name, captions=True).examples
    assert list(map(caption_of, examples)) == ['"Rain", a sign', "[1] cat, oils"]


@pytest.mark.parametrize("first", ["neon sign, text, night", "{red|blue} car"])
def test_a_line_is_a_prompt_whatever_it_looks_like(tmp_path, first):
    (tmp_path / "a.txt").write_text("\n".join(lines := [first, "a cat, sitting, on a mat"]))
    assert list(map(caption_of, read_examples(tmp_path / "a.txt", captions=True).examples)) == lines


def test_the_data_command_reads_a_file_as_a_run_does(tmp_path):
    (tmp_path / "a.txt").write_text("sign, text, night\n")
    result = command("data", tmp_path / "a.txt", "--diffusion")
    assert json.loads(result.stdout)["messages"] == [{"role": "user", "content": "sign, text, night"}]


def test_an_image_folders_metadata_is_read_and_some_prompts_are_dropped(train, tmp_path, monkeypatch):
    write_lines(tmp_path / "metadata.jsonl", [{"file_name": "a cat-0.png", "text": "a cat"}] * 40)
    prompts, encode = [], Coders.encode_prompts
    monkeypatch.setattr(
        Coders, "encode_prompts", lambda own, texts: prompts.extend(texts) or encode(own, texts)
    )
    settings = [
        f"data.path={tmp_path}",
        "rollout.prompts_per_step=40",
        "diffusion.prompt_dropout=0.75",
        "run.steps=1",
    ]
    train("run", *settings, algorithm="sft")
    assert 4 < prompts.count("a cat") == 40 - prompts.count("") < 16


def test_a_hub_name_and_a_function_give_the_folders_run(train, pipelines, tmp_path, monkeypatch):
    """The hub is stood in for by its cache. The weights are in several files, as are the export's."""
    folder = hub_folder(tmp_path / "hub", "some/pipeline")
    load_pipeline(pipelines("sd3")).save_pretrained(folder, max_shard_size="100KB")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "chooser.py").write_text("def name():\n    return 'some/pipeline'")
    plain = train("plain")
    monkeypatch.setattr("milepost.models.shard_files.FILE_BYTES", 10**5)
    run = train("run", f"model.path={tmp_path / 'chooser.py'}:name")
    assert len(list(run.path.glob("final/transformer/*.safetensors"))) > 1
    load_pipeline(run.path / "final").save_pretrained(tmp_path / "joined")
    assert_same_weights(tmp_path / "joined", plain.path / "final")
