import shutil
import time

import pytest

from milepost.config import load_config
from tests.support.runs import REPOSITORY, Finished, command


def test_its_config_serves_nft_too():
    assert load_config(REPOSITORY / "examples/diffusion.toml", ["algorithm.name=nft"]).diffusion


@pytest.mark.long
def test_both_algorithms_learn_to_draw_what_they_were_never_asked_for(tmp_path):
    shutil.copytree(REPOSITORY / "examples/shapes", tmp_path / "shapes")
    config = shutil.copy(REPOSITORY / "examples/diffusion.toml", tmp_path)
    for name in ("flow_grpo", "nft"):
        began = time.monotonic()
        result = command(
            "train", config, f"algorithm.name={name}", f"run.dir={tmp_path / name}", "model.device=cpu"
        )
        assert result.returncode == 0, result.stderr
        assert ("by sft" in result.stdout) == (name == "flow_grpo")
        first, *_, last = Finished(tmp_path / name).evals()
        print(f"{name}, in {time.monotonic() - began:.0f} s: from {first} to {last}")
        assert last["reward"] > first["reward"] + 0.2
