"""Tensors that are divided between ranks, as FSDP2 divides parameters."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, so left to the user
    return module is not None and isinstance(tensor, module.DTensor)


def division(param: Any) -> Any:
    """Equal for parameters that are divided alike."""
    return (param.device_mesh, param.placements) if is_sharded(param) else None


def local(tensor: Any, param: Tensor) -> Any:
    """This rank's part of a tensor. None if it is not divided as the parameter is."""
    if not is_sharded(param):
        return tensor
    return tensor._local_tensor if division(tensor) == division(param) else None


def aligned(tensor: Any, param: Any) -> Tensor:
    """This rank's part of a tensor, once the ranks have divided it as the parameter is."""
    part = local(tensor, param)
    return tensor.redistribute(*division(param)).to_local() if part is None else part


def ranks(param: Any) -> int:
    return param.device_mesh.size() if is_sharded(param) else 1


def on_whole(function: Callable[[Tensor], Tensor], parts: Tensor, param: Any) -> Tensor:
    """Apply a function of stacks of whole tensors to a stack of parts of tensors like `param`.

    Each rank assembles its own share of the stack, so the work is divided too.
    """
    if not is_sharded(param):
        return function(parts)
    from torch.distributed.tensor import DTensor, Shard

    mesh, shape = param.device_mesh, (len(parts), *param.shape)
    layout: dict[str, Any] = {
        "shape": shape,
        "stride": parts.new_empty(shape, device="meta").stride(),
    }
    by_part = [_one_axis_on(placement) for placement in param.placements]
    by_tensor = [each if each.is_replicate() else Shard(0) for each in by_part]
    mine = DTensor.from_local(parts, mesh, by_part, **layout).redistribute(mesh, by_tensor)
    result = function(mine.to_local()).to(parts.dtype) if len(mine.to_local()) else mine.to_local()
    stack = DTensor.from_local(result, mesh, by_tensor, **layout)
    return stack.redistribute(mesh, by_part).to_local()


def _one_axis_on(placement: Any) -> Any:
    if placement.is_replicate():
        return placement
    # FSDP2 on top of tensor parallelism interleaves its shards.
    options = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(placement.dim + 1, **options)
