import pytest

pytest.register_assert_rewrite(*(f"tests.combinations.{name}" for name in ("effects", "refusals", "trials")))
