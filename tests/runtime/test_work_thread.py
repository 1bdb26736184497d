import pytest

from milepost.runtime.threads import WorkThread


def test_a_work_thread_is_busy_only_during_a_job_even_one_that_fails():
    with WorkThread("test", lambda: None) as thread:
        assert thread.busy_s() is None
        assert thread.submit(thread.busy_s).result() >= 0
        with pytest.raises(ZeroDivisionError):
            thread.submit(divmod, 1, 0).result()
        assert thread.busy_s() is None
