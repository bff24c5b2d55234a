"""Everything that a run needs to go on exactly, in one file that holds no code."""

import os
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ravine import ranks, storage

KIND, VERSION = "training checkpoint", 1


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def save(
    path: str | os.PathLike[str], parts: Mapping[str, Stateful], own: Collection[str] = ()
) -> None:
    """Rank 0 writes. The other ranks send it the parts that they have their `own` of."""
    arrays: dict[str, np.ndarray] = {}
    if ranks.index():
        parts = {_of_rank(name): parts[name] for name in own}
    settings = {name: _encode(part.state_dict(), name, arrays) for name, part in parts.items()}
    others = ranks.gather((arrays, settings) if ranks.index() else None)[1:]
    if not ranks.index():
        for their_arrays, their_settings in others:
            arrays, settings = arrays | their_arrays, settings | their_settings
        storage.save(path, KIND, VERSION, arrays, settings)


def load(path: str | os.PathLike[str], parts: Mapping[str, Stateful]) -> None:
    """Restore the parts, in their order."""
    arrays, settings, _ = storage.load(path, KIND, VERSION)
    for name, part in parts.items():
        try:
            part.load_state_dict(_decode(settings.get(_of_rank(name), settings[name]), arrays))
        except (KeyError, RuntimeError, ValueError) as error:
            raise ValueError(f"{path} is from a run with another {name}: {error}") from None


def _of_rank(name: str) -> str:
    return f"{name} of rank {ranks.index()}"


class Buffers:
    """A model's state without its parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def state_dict(self) -> dict[str, Any]:
        state = self.model.state_dict(keep_vars=True).items()
        return {name: value for name, value in state if not isinstance(value, nn.Parameter)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state, strict=False)


class Same:
    """A value that a resumed run must share with the saved one."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        if state != self.value:
            raise ValueError(f"it has {state}, not {self.value}")


class Tensors:
    """Tensors that are restored in place."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def state_dict(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self.tensors]

    def load_state_dict(self, state: list[Tensor]) -> None:
        with torch.no_grad():
            for tensor, value in zip(self.tensors, state, strict=True):
                tensor.copy_(value)


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for `value`. Every JSON object in it is a tag; the tensors go to `arrays`."""
    if isinstance(value, Tensor) and not hasattr(value, "device_mesh"):  # FSDP's shards have one
        if value.is_sparse:
            value = value.coalesce()
            return {"sparse": _encode([value.indices(), value.values(), value.shape], name, arrays)}
        tensor = value.detach().cpu()
        if tensor.is_complex():
            return {"complex": _encode(torch.view_as_real(tensor), name, arrays)}
        if tensor.dtype == torch.bfloat16:  # which NumPy lacks
            return {"bfloat16": _encode(tensor.view(torch.int16), name, arrays)}
        arrays[name] = tensor.numpy()
        return {"tensor": name}
    if isinstance(value, np.ndarray):
        return {"array": _encode(torch.from_numpy(value), name, arrays)}
    if isinstance(value, Mapping):
        pairs = ([_encode(x, f"{name}/{k}", arrays) for x in (k, v)] for k, v in value.items())
        return {"dict": list(pairs)}
    if isinstance(value, tuple | list):
        items = [_encode(item, f"{name}/{i}", arrays) for i, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ValueError(f"a checkpoint cannot hold {name}, which is a {type(value).__name__}")


def _decode(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    return (
        torch.tensor(arrays[content]) if tag == "tensor" else _TAGS[tag](_decode(content, arrays))
    )


_TAGS: dict[str, Any] = {
    "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    "complex": torch.view_as_complex,
    "bfloat16": lambda bits: bits.view(torch.bfloat16),
    "array": Tensor.numpy,
    "dict": dict,
    "tuple": tuple,
}
