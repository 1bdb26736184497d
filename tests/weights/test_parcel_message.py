import json

import pytest
import torch
from pydantic import ValidationError

from milepost.weights import Parcel
from tests.weights.publishing import Publisher


@pytest.fixture
def parcel(tmp_path):
    return Publisher("disk", tmp_path).publish(7, [("a", torch.ones(2, 3)), ("b", torch.ones(()))])


def test_a_parcel_survives_json(parcel):
    fields = parcel.model_dump(mode="json")
    assert (fields["format_version"], fields["version"], fields["transport"]) == (2, 7, "disk")
    assert Parcel.model_validate_json(json.dumps(fields)) == Parcel.model_validate(fields) == parcel


@pytest.mark.parametrize(
    "change", [{"format_version": 1}, {"version": "7"}, {"transport": "post"}, {"more": 1}]
)
def test_a_malformed_parcel_is_refused(parcel, change):
    with pytest.raises(ValidationError, match=next(iter(change))):
        Parcel.model_validate_json(json.dumps(parcel.model_dump(mode="json") | change))


@pytest.mark.parametrize(
    "change", [{"offset": -256}, {"offset": 257}, {"shape": [-1]}, {"dtype": "torch.load"}, {"name": "b"}]
)
def test_a_malformed_manifest_is_refused(parcel, change):
    fields = parcel.model_dump(mode="json")
    fields["manifest"][0] |= change
    with pytest.raises(ValidationError, match=next(iter(change))):
        Parcel.model_validate_json(json.dumps(fields))


def test_an_empty_shape_that_no_tensor_can_have_is_refused(parcel):
    fields = parcel.model_dump(mode="json")
    fields["manifest"][0]["shape"] = [0, 2**63]
    with pytest.raises(ValidationError, match="shape"):
        Parcel.model_validate(fields)
