"""The 64-GPU recipe, shrunken: eight Megatron ranks on two Ray nodes, with real sandboxes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import milepost
from tests.connectors.harbor_folders import TERMINAL_TASKS
from tests.support.models import EOS, byte_tokenizer, load_reference, save_model
from tests.support.ranks import allow_megatron, rank_processes
from tests.support.ray_cluster import spread_bundles, two_nodes
from tests.support.runs import REPOSITORY, Finished
from tests.support.scripted import CHAT_TEMPLATE
from tests.support.sglang_servers import KEY_VARIABLES, ROUTES, Server, attached_to

pytestmark = [pytest.mark.environment("ray"), pytest.mark.long]
RECIPE = REPOSITORY / "examples/cluster/glm-5.2.toml"
STEPS, CONTEXT = 4, 2048
SHRUNKEN = [
    *("train.ranks=8", "train.pipeline_ranks=2", "train.sequence_ranks=2", "train.expert_ranks=4"),
    *("rollout.prompts_per_step=2", "rollout.max_new_tokens=3", f"rollout.max_context_tokens={CONTEXT}"),
    *("model.device=cpu", "model.precision=fp32", "task.max_turns=3", f"run.steps={STEPS}"),
    *("train.lr=1e-3", "train.warmup_steps=0", "train.rank_timeout_s=600"),
]


def save_guesser(folder, family, **settings):
    """A random model with a token for each task's solution, which draws little but those and its end."""
    save_model(folder, family, max_position_embeddings=2 * CONTEXT, tie_word_embeddings=False, **settings)
    tokenizer = byte_tokenizer(CHAT_TEMPLATE)
    scripts = (path.read_text().removeprefix("#!/bin/bash\n") for path in TERMINAL_TASKS.glob("*/solution/*"))
    tokenizer.add_tokens(commands := [f"```bash\n{script}```\n" for script in sorted(scripts)])
    tokenizer.save_pretrained(folder)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][:, 0] = 10
    weights["lm_head.weight"][:, 0] = 0
    weights["lm_head.weight"][[EOS, *tokenizer.convert_tokens_to_ids(commands)], 0] = 3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def cluster():
    """Not the shared one, since its nodes must inherit the ranks' path."""
    with pytest.MonkeyPatch.context() as patch:
        allow_megatron(patch)
        with two_nodes(cpus_each=5) as nodes:
            spread_bundles(patch)
            yield nodes


def check_recipe(cluster, folder, model, capsys, *engines):
    places = [f"cluster.address={cluster.address}", f"run.dir={folder / 'run'}", f"model.path={model}"]
    run = Finished(milepost.train(RECIPE, [*SHRUNKEN, *places, f"train.scratch_dir={folder}", *engines]))
    printed = capsys.readouterr().out
    assert f"8 trainer ranks on the CPU and the CPU of {cluster.second}" in printed
    assert not rank_processes()
    assert run.column("reward/unscored") == [0] * STEPS
    assert max(run.column("staleness/max")) == 1
    assert sum(norm > 0 for norm in run.column("grad_norm")) > STEPS / 2
    assert max(gap for gap in run.column("logprob_gap/max") if gap is not None) < 1e-3
    assert run.column("routing/disagreement")[0] < 0.01
    assert max(run.column("routing/disagreement")) > 0, "stale replies' experts were not replayed"
    assert {line["reward"] for step in range(1, STEPS + 1) for line in run.samples(step)} == {0, 1}
    before, after = (load_reference(own).state_dict() for own in (model, run.path / "final"))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "indexer" in name or "correction_bias" in name}
    with capsys.disabled():
        print({name: run.column(name) for name in ("logprob_gap/max", "logprob_gap/tokens", "reward/mean")})
    return run


def test_glm_5_on_the_native_engine(cluster, tmp_path, capsys):
    """SGLang's latent attention does not run on a CPU."""
    model = save_guesser(tmp_path / "model", "glm_moe_dsa", index_topk=64)
    check_recipe(cluster, tmp_path, model, capsys, "rollout.backend=native", "sglang.urls=[]")


def test_a_qwen3_mixture_on_sglang(cluster, tmp_path, capsys, monkeypatch):
    for name, key in KEY_VARIABLES.items():
        monkeypatch.setenv(name, key)
    model = save_guesser(tmp_path / "model", "qwen3_moe", head_dim=16)
    room = ["--context-length", str(CONTEXT + 16), "--max-total-tokens", str(32 * CONTEXT)]
    server = Server(model, 30500, ROUTES, *room)
    try:
        run = check_recipe(cluster, tmp_path, model, capsys, *attached_to(server.wait()))
        held = server.checksum()
        server.load(run.path / "final")
        assert server.checksum() == held
    finally:
        server.kill()
