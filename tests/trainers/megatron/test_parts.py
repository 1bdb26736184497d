import numpy as np
import pytest
import torch

from milepost.trainers.megatron.parts import Box, Part


@pytest.mark.parametrize("seed", range(20))
def test_any_cut_of_a_tensor_falls_into_boxes_that_hold_each_of_its_values_once(seed):
    rng = np.random.default_rng(seed)
    rows, columns, before = (int(count) for count in rng.integers(1, 7, 3))
    whole = torch.arange(1.0, 1 + 12 * 12).view(12, 12)
    box = Box("weight", range(3, 3 + rows), range(2, 2 + columns))
    tensor = torch.cat(
        [torch.zeros(before, columns), whole[3 : 3 + rows, 2 : 2 + columns], torch.zeros(2, columns)]
    )
    edges = [-5, *sorted(rng.integers(0, tensor.numel(), 3).tolist()), tensor.numel() + 5]

    rebuilt = torch.zeros_like(whole)
    for elements in map(range, edges, edges[1:]):
        pieces = list(Part(box, tensor, before * columns).within(elements))
        assert len(pieces) <= 3
        for piece in pieces:
            assert elements.start <= piece.first < piece.first + piece.box.size <= elements.stop
            piece.box.of(rebuilt).add_(piece.values)
    assert torch.equal(box.of(rebuilt), box.of(whole))
    assert rebuilt.count_nonzero() == rows * columns


def test_a_vector_is_one_column_and_stacked_matrices_lie_one_under_another():
    assert Box("", range(1, 3), range(1)).of(torch.arange(4)).tolist() == [[1], [2]]
    assert Box("", range(1, 3), range(2)).of(torch.arange(8).view(2, 2, 2)).tolist() == [[2, 3], [4, 5]]
