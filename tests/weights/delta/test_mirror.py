import json
import os
import resource
import shutil
import subprocess
import sys
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from milepost.config import ModelConfig
from milepost.models import Pretrained, shard_files
from milepost.models.quantisation.selection import quantised
from milepost.weights import TransportError, checksums
from milepost.weights.delta import scratch as scratch_module


@pytest.fixture
def behind(run, engine):
    """The engine holds version 1, and 2 and 3 have been published. Gives version 1's bits."""
    run.train(1)
    run.send(engine)
    bits = run.bits()
    run.train(2, 3)
    return bits


def edit_manifest(run, version, edit):
    (path,) = run.files(f"{version:06}.json")
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def move_behind_a_link(path):
    path.symlink_to(path.rename(path.parent.parent / "outside"))


def first_piece(manifest):
    return manifest["parts"][0]["pieces"][0]


def assert_exposes_nothing(mirror):
    assert mirror.version is None
    for expose in (lambda: mirror.folder, lambda: mirror.pieces, mirror.weights):
        with pytest.raises(TransportError, match="no verified version"):
            expose()


@pytest.mark.parametrize("file_bytes", [2**31, 50_000], ids=["one file", "several"])
def test_the_folder_loads_in_transformers_with_its_untrained_tensors(
    tiny, tmp_path, new_run, new_engine, monkeypatch, file_bytes
):
    monkeypatch.setattr(shard_files, "FILE_BYTES", file_bytes)
    path, untrained = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors", torch.randn(4, 3)
    save_file(load_file(tiny / path.name) | {"mtp.fc.weight": untrained}, path)
    model = Pretrained(str(path.parent))
    run, engine = new_run({name: tensor.bfloat16() for name, tensor in model.weights()}), new_engine(model)
    for version in (1, 2):
        run.train(version)
        run.send(engine)

    folder = engine.mirror.folder
    loaded, info = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not info["missing_keys"]
    assert run.bits_of(loaded.named_parameters()) == run.bits()
    assert torch.equal(Pretrained(str(folder)).untrained["mtp.fc.weight"], untrained)
    assert AutoTokenizer.from_pretrained(folder).chat_template == model.tokenizer.chat_template
    assert (len(list(folder.glob("*.safetensors"))) > 1) == (file_bytes < 2**31)
    assert run.is_held_by(engine)
    assert {piece.name: piece.checksum for piece in engine.mirror.pieces} == checksums(run.weights.items())


@pytest.mark.parametrize(
    ("precision", "method", "exceptions"),
    [("fp8", "fp8", "modules_to_not_convert"), ("mxfp4", "compressed-tensors", "ignore")],
)
def test_a_packed_folder_describes_itself(model, new_run, engine, precision, method, exceptions):
    config = ModelConfig(path=model.name, precision=precision, keep_bf16=("layers.0.mlp.down_proj",))
    plan = quantised(model, model.architecture, config, None).quantisation
    # With so few ids, the largest tensor is one of codes.
    weights = {name: (each[:2] if "embed" in name else each).bfloat16() for name, each in model.weights()}
    run = new_run(dict(plan.pack(weights.items(), torch.bfloat16, torch.device("cpu"))))
    run.train(1)
    run.send(engine)
    written = json.loads((engine.mirror.folder / "config.json").read_text())
    assert (written["dtype"], written["quantization_config"]["quant_method"]) == ("bfloat16", method)
    assert written["quantization_config"][exceptions] == ["lm_head", "model.layers.0.mlp.down_proj"]


@pytest.mark.parametrize("name", ["000002*.delta", "000003*.delta", "000002.json", "000003.json"])
@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (flip_a_bit, "is corrupt"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is (truncated|corrupt)"),
        (lambda path: os.truncate(path, 2**30 + 1), "is corrupt: it has 1,073,741,825 bytes"),
        (lambda path: path.unlink(), "is missing"),
        (move_behind_a_link, "cannot be read: it is a link"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "is not a plain file"),
    ],
    ids=["flipped", "truncated", "huge", "missing", "link", "pipe"],
)
def test_a_damaged_file_is_named_and_the_old_version_stays_whole(run, engine, behind, name, damage, fault):
    (path,) = run.files(name)
    content = path.read_bytes()
    damage(path)
    with pytest.raises(TransportError, match=f"{path.name} {fault}"):
        engine.mirror.advance(run.folder, 3)
    assert engine.mirror.version == 1
    assert run.bits_of(engine.mirror.weights()) == behind
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    engine.mirror.advance(run.folder, 3)
    assert run.is_held_by(engine)


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda m: m.update(format_version=2), "has format version 2, and this engine reads 1"),
        (lambda m: m["label"].update(version=2), "out of order: it describes version 2"),
        (lambda m: m["parent"].update(id="0" * 32), "out of order: it was not made from"),
        (lambda m: m["parent"].update(version=1), "out of order"),
        (lambda m: m.update(parent=m["label"]), "out of order"),
        (lambda m: m.update(parent=None), "neither a full version nor a delta"),
        (lambda m: m.update(is_full=True), "must have these files: delta, full"),
        (lambda m: m["label"].update(id="/../../outside"), "label.id"),
        (lambda m: m["parts"][0].update(rank="../outside"), "parts.0.rank"),
        (lambda m: m["parts"][0]["pieces"].pop(), "the pieces of norm"),
        (lambda m: m["parts"].append(m["parts"][0]), "the pieces of matrix"),
        (lambda m: first_piece(m).update(first_row=1), "the pieces of matrix"),
        (lambda m: first_piece(m).update(dtype="torch.float16"), "the pieces of matrix"),
        (lambda m: m["specs"].append(m["specs"][0]), "the pieces of matrix"),
        (lambda m: m["specs"].pop(), "norm is not among its weights"),
        (lambda m: m.update(specs=[], parts=[]), "specs"),
    ],
)
def test_a_manifest_that_does_not_add_up_is_refused(run, engine, behind, edit, fault):
    edit_manifest(run, 3, edit)
    with pytest.raises(TransportError, match=f"version-000003.json .*{fault}"):
        engine.mirror.advance(run.folder, 3)
    assert run.bits_of(engine.mirror.weights()) == behind


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"shape": [10**9, 300]}, "smaller than its pieces"),
        ({"shape": [0, 10**30]}, "is corrupt: specs.0.shape.1"),
        ({"shape": [1, 1], "dtype": "torch.complex128"}, "no model folder can hold"),
    ],
)
def test_a_manifest_cannot_make_an_engine_set_aside_whatever_it_likes(run, engine, change, fault):
    run.train(1)
    edit_manifest(run, 1, lambda m: [each.update(change) for each in (m["specs"][0], first_piece(m))])
    with pytest.raises(TransportError, match=fault):
        engine.mirror.advance(run.folder, 1)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (bytes(8), "matrix, from row 0, does not match the trainer's checksum"),
        (b"\1\0\0\0\7" + bytes(4), r"\.delta is corrupt at matrix"),
        (b"\xff" * 4, r"\.delta is corrupt: it has a block of 4,294,967,295 bytes"),
        (bytes(4), r"\.delta is truncated"),
    ],
)
def test_a_wrong_delta_with_a_right_checksum_is_never_exposed(run, engine, behind, content, fault):
    run.files("000003*.delta")[0].write_bytes(content)
    fingerprint = {"size": len(content), "crc32": zlib.crc32(content)}
    edit_manifest(run, 3, lambda m: m["parts"][0]["files"].update(delta=fingerprint))
    with pytest.raises(TransportError, match=fault):
        engine.mirror.advance(run.folder, 3)
    assert_exposes_nothing(engine.mirror)
    engine.mirror.advance(run.folder, 1)
    assert run.bits_of(engine.mirror.weights()) == behind


def test_a_damaged_mirror_mends_itself_from_the_full_version(run, engine, behind):
    flip_a_bit(engine.mirror.folder / "model.safetensors")
    assert run.bits_of(engine.mirror.weights()) != behind
    engine.mirror.advance(run.folder, 3)
    assert run.is_held_by(engine)


def test_a_mirror_without_room_says_so_and_recovers(run, engine):
    run.train(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        (refusal,) = run.send(engine)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Set TMPDIR" in str(refusal)
    assert_exposes_nothing(engine.mirror)
    run.send(engine)
    assert run.is_held_by(engine)


def test_closing_removes_the_mirror(engine, behind, scratch):
    engine.mirror.close()
    assert_exposes_nothing(engine.mirror)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("sweeper", ["the next mirror", "the run's end"])
def test_a_mirror_is_swept_once_its_process_is_killed(run, new_engine, scratch, sweeper):
    sweep = run.close if sweeper == "the run's end" else lambda: new_engine().mirror.close()
    # By its path, since importing the package would import PyTorch.
    hold = "import runpy, sys; s = runpy.run_path(sys.argv[1])['Scratch'](); print(s.path); sys.stdin.read()"
    command = [sys.executable, "-uc", hold, scratch_module.__file__]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        folder = process.stdout.readline().strip()
        sweep()
        assert os.path.isdir(folder)
        process.kill()
    assert os.path.isdir(folder)
    sweep()
    assert not list(scratch.iterdir())
