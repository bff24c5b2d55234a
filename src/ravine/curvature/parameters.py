"""Many parameter tensors as one flat vector."""

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor


class Parameters(tuple[Tensor, ...]):
    """Tensors that keep their own storage, read and written through flat vectors."""

    def __init__(self, _: Iterable[Tensor]) -> None:
        if not any(p.requires_grad for p in self):
            raise ValueError("there is no parameter that requires a gradient")
        if any(p.is_complex() for p in self):
            raise ValueError("complex parameters are not supported; store torch.view_as_real(p)")
        self.sizes = [p.numel() for p in self]
        self.size = sum(self.sizes)
        self.device = self[0].device
        self.dtype = reduce(torch.promote_types, (p.dtype for p in self), torch.float32)

    def zeros(self) -> Tensor:
        return torch.zeros(self.size, dtype=self.dtype, device=self.device)

    def join(self, parts: Sequence[Tensor | None]) -> Tensor:
        """One vector from a tensor for each parameter. None stands for zeros."""
        dense = [
            p.new_zeros(p.numel()) if part is None else part.to_dense().reshape(-1)
            for p, part in zip(self, parts, strict=True)
        ]
        return torch.cat(dense).to(self.dtype)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a vector in the parameters' shapes."""
        parts = vector.split_with_sizes(self.sizes)
        return [part.view(p.shape) for part, p in zip(parts, self, strict=True)]

    def read(self) -> Tensor:
        return self.join([p.detach() for p in self])

    def write(self, vector: Tensor) -> None:
        """Set the values unseen by autograd: a kept graph is good again once they are put back."""
        if self._flat_views:
            torch.split_with_sizes_copy(vector, self.sizes, out=self._flat_views)
        else:
            for p, part in zip(self, self.split(vector), strict=True):
                p.data.copy_(part)
        torch.clear_autocast_cache()

    @cached_property
    def _flat_views(self) -> list[Tensor]:
        """For writing all at once, which needs one type and contiguous memory."""
        alike = all(p.is_contiguous() and p.dtype == self.dtype and p.is_cpu for p in self)
        return [p.data.view(-1) for p in self] if alike else []

    def grad(
        self,
        roots: Sequence,
        cotangents: Sequence[Tensor] | None = None,
        *,
        graph: bool = False,
        keep: bool = True,
    ) -> list[Tensor | None]:
        """Σ cotangent·∂root/∂p for each parameter. `keep` leaves the graph for later passes."""
        live = [p for p in self if p.requires_grad]
        found = iter(torch.autograd.grad(roots, live, cotangents, keep, graph, allow_unused=True))
        return [next(found) if p.requires_grad else None for p in self]
