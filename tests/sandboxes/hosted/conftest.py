import shutil

import pytest

from tests.sandboxes.hosted.standins import Cloud


@pytest.fixture
def cloud(tmp_path_factory):
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    cloud = Cloud(tmp_path_factory.mktemp("cloud"))
    yield cloud
    cloud.delete_all()
