"""A damaged delta is refused, or gives exactly the trainer's tensors."""

import json
import zlib

import numpy as np
import pytest
import torch

from milepost.weights import TransportError
from milepost.weights.delta import Mirror, codec
from milepost.weights.proof import rows_for
from tests.fuzz.mutation import mutated_bytes, mutated_json
from tests.weights.delta.conftest import Run


def test_codes(fuzz):
    def draw(rng):
        dtype, size = f"<u{rng.choice([1, 2, 4, 8])}", rng.choice([1, 2, 255, 256, 700])
        values = np.random.default_rng(rng.getrandbits(32))
        old = values.integers(2**64, size=size, dtype=np.uint64).astype(dtype)
        steps = values.integers(-2, 3, size) * (values.random(size) < rng.choice([0.003, 0.1, 1]))
        new = old + steps.astype(dtype)
        code = codec.encode_changes(old.copy(), new)
        return dtype, old.tobytes(), new.tobytes(), code, mutated_bytes(rng, code)

    def check(dtype, old, new, code, damaged):
        codec.apply(code, words := np.frombuffer(old, dtype).copy())
        assert words.tobytes() == new
        try:
            codec.apply(damaged, words)  # It has no checksum of its own, so it may mean other changes.
        except ValueError:
            assert words.tobytes() == new
            return False
        return True

    fuzz(draw, check, 200)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A full version and two deltas, with each one's bits."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("os.fsync", lambda _: None)  # It would take most of the time.
    torch.manual_seed(0)
    weights = {"matrix": torch.randn(40, 30).bfloat16(), "norm": torch.randn(30), "scalar": torch.tensor(1.0)}
    run, bits = Run(tmp_path / "weights", weights), {}
    for version in (1, 2, 3):
        run.train(version)
        bits[version] = run.bits()
    yield run, bits
    run.close()


def test_folders(fuzz, published):
    run, bits = published
    sound = {path.name: path.read_bytes() for path in run.files("*")}

    def draw(rng):
        name = rng.choice(list(sound))
        if name.endswith(".json"):
            return rng.choice([0, 1]), {name: mutated_json(rng, json.loads(sound[name]))}
        # The manifest vouches for the damage, or nothing would get past the file's checksum.
        content, manifest_name = mutated_bytes(rng, sound[name]), f"{name[:14]}.json"
        manifest = json.loads(sound[manifest_name])
        manifest["parts"][0]["files"][name.rpartition(".")[2]] = {
            "size": len(content),
            "crc32": zlib.crc32(content),
        }
        return rng.choice([0, 1]), {name: content, manifest_name: json.dumps(manifest).encode()}

    def write(files):
        for name, content in files.items():
            (run.folder / name).write_bytes(content)

    def check(held, damaged):
        mirror = Mirror(None)
        try:
            if held:
                mirror.advance(run.folder, held)
            write(damaged)
            try:
                mirror.advance(run.folder, 3)
                assert mirror.version == 3
            except TransportError:
                assert mirror.version in (held, None)
            # As an engine does. It refuses no version at all, and other names than its own.
            rows_for(mirror.pieces, run.weights)
            assert run.bits_of(mirror.weights()) == bits[mirror.version]
            return mirror.version == 3
        except TransportError:
            return False
        finally:
            mirror.close()
            write({name: sound[name] for name in damaged})

    fuzz(draw, check, 40)
