import pytest
import torch

from nibbletune.kernels import buffers, recomputable
from nibbletune.kernels.recompute import recipe_of

SHAPE = (300, 500)


def take():
    return buffers.empty(SHAPE, torch.float32)


def test_memory_is_reused_only_once_every_view_of_it_is_gone():
    with buffers.Pool().one_pass():
        first = take()
        address, view = first.data_ptr(), first[1:]
        del first
        second = take()
        assert second.data_ptr() != address
        del view
        assert take().data_ptr() == address


def test_the_next_pass_reuses_memory_whatever_its_shapes():
    pool = buffers.Pool()
    with pool.one_pass():
        address = take().data_ptr()
    with pool.one_pass():
        assert buffers.empty((777, 333), torch.bfloat16).data_ptr() == address


def test_a_tensor_that_outlives_its_pass_keeps_its_values():
    pool = buffers.Pool()
    with pool.one_pass():
        kept = take().fill_(1)
    with pool.one_pass():
        others = [take().fill_(2) for _ in range(3)]
    assert kept.eq(1).all()
    assert all(other.eq(2).all() for other in others)


def test_a_result_changed_in_place_is_not_recomputed():
    result = recomputable(torch.sin, torch.ones(3, requires_grad=True))
    assert torch.equal(recipe_of(result).value, result)
    assert recipe_of(result.mul_(2)) is None


def test_an_input_changed_in_place_is_an_error():
    x = torch.ones(3, requires_grad=True) * 2
    recipe = recipe_of(recomputable(torch.sin, x))
    x.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = recipe.value
