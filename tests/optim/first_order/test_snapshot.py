import numpy as np
import pytest
import torch
from torch import nn

from ravine.optim.first_order.snapshot import Snapshot


class Subclass(nn.Parameter):
    pass


def with_data(change):
    return lambda p: setattr(p, "data", change(p.data))


CHANGES = {
    "new memory": with_data(torch.clone),
    "transposed": with_data(lambda x: x.mT),
    "shortened": with_data(lambda x: x[..., :1]),
    "shifted": with_data(lambda x: x.as_strided(x.shape, x.stride(), 1)),
    "retyped": with_data(lambda x: x.view(torch.bfloat16)),
    "lazily negated": lambda p: torch._C._set_neg(p, True),
    "freed": lambda p: p.untyped_storage().resize_(0),
    "shared": lambda p: p.share_memory_(),
    "lazily cloned": lambda p: torch._lazy_clone(p),
    "swapped": lambda p: torch.utils.swap_tensors(p, nn.Parameter(torch.ones(2))),
    "swapped for a sparse one": lambda p: torch.utils.swap_tensors(p, torch.eye(2).to_sparse()),
    "of another class": lambda p: setattr(p, "__class__", Subclass),
}


@pytest.mark.parametrize("axes", [2, 5, 6])
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_seen(change, axes):
    p = nn.Parameter(torch.zeros(2, *[2] * axes, dtype=torch.float16)[0])
    snapshot = Snapshot(tensors := [torch.ones(3), p])
    CHANGES[change](p)
    assert not snapshot.matches(tensors)


@pytest.mark.parametrize("other", [None, 1.5, torch.ones(3), torch.eye(2).to_sparse()])
def test_another_object_is_seen(other):
    snapshot = Snapshot(tensors := [torch.ones(3)])
    assert not snapshot.matches([other])
    assert not snapshot.matches([*tensors, other])


def located(tensor, like):
    addresses = np.zeros(1, np.int64)
    return Snapshot([like]).locate([tensor], addresses, like.itemsize) and addresses[0]


@pytest.mark.parametrize("shape", [(), (4,), (2, 3), (2, 1, 2, 3, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
def test_a_like_tensor_is_located(shape, dtype):
    like = nn.Parameter(torch.zeros(shape, dtype=dtype))
    view = torch.zeros(3, *shape, dtype=dtype)[2]
    assert located(view, like) == view.data_ptr()


def test_an_unlike_tensor_is_not():
    like, freed = torch.ones(3, 3), torch.ones(3, 3)
    freed.untyped_storage().resize_(0)
    layouts = [like.T, like[:2], like[None], like[0], like.to_sparse(), like._neg_view(), freed]
    for other in [None, *layouts, like.int(), like.double(), like.to("meta"), Subclass(like)]:
        assert not located(other, like)


def test_training_is_no_change():
    p = nn.Parameter(torch.ones(3, 3))
    snapshot = Snapshot([p])
    p.square().sum().backward()
    with torch.no_grad():
        p -= p.grad
    assert snapshot.matches([p])
