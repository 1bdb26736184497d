import os
import sys

import pytest

from milepost.observe.text import print_text


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_costs_a_log_one_line_and_not_all_later_ones():
    with open("/dev/full", "w") as log:
        print_text("lost", log)
        assert os.path.samestat(os.fstat(log.fileno()), os.stat("/dev/full"))
        log.flush()  # As Python does at exit, where a failure would change the status.
