import torch
from safetensors.torch import load_file

from milepost.trainers import snapshots
from milepost.trainers.snapshots import MODEL, RankSnapshot
from milepost.weights.shards import WholeWeights


def test_ranks_write_their_files_at_the_same_time(tmp_path, monkeypatch):
    """They gather in step, so a file that one rank wrote by itself would hold up all the others."""
    monkeypatch.setattr("milepost.models.shard_files.FILE_BYTES", 400)
    expected = {f"weight {n}": torch.full([100], float(n)) for n in range(7)}
    gathered, moments, write = [], [], snapshots.write_file

    class Counted(WholeWeights):
        def gather(self, names):
            gathered.extend(names)
            return super().gather(names)

    monkeypatch.setattr(
        snapshots, "write_file", lambda *given: (moments.append(len(gathered)), write(*given))
    )
    for rank in range(3):
        gathered.clear()
        RankSnapshot({MODEL: Counted(expected.items())}, {}, False, rank, 3).write(tmp_path)
    assert moments == [3, 6, 7, 3, 6, 3, 6]
    written = {name: own for file in tmp_path.glob("*.safetensors") for name, own in load_file(file).items()}
    torch.testing.assert_close(written, expected)
