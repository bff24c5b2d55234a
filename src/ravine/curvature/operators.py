"""Curvature matrices that are only ever multiplied by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ravine.curvature.chain import Chain
from ravine.curvature.closures import Closure, Evaluation, Parts
from ravine.curvature.jacobian import Jacobian, check_custom_functions, named_failures
from ravine.curvature.losses import loss_hessian, random_signs
from ravine.curvature.objective import Objective
from ravine.curvature.parameters import Parameters
from ravine.curvature.problem import Problem
from ravine.linalg import empty

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

MAX_DENSE = 30_000  # parameters; the matrix is then 3.6 GB in float32


class Batch(ABC):
    """One batch's curvature."""

    def __init__(self, evaluation: Evaluation, params: Parameters) -> None:
        self.evaluation, self.params = evaluation, params
        self.hidden = [states for states in evaluation.hidden if states.requires_grad]

    @abstractmethod
    def product(self, vector: Tensor, structural: float) -> Tensor: ...

    def quadratic(self, vector: Tensor, structural: float) -> Tensor:
        return vector.dot(self.product(vector, structural))

    def _hidden_cotangents(self, tangents: Sequence[Tensor], structural: float) -> list[Tensor]:
        """The Hessian of ½·structural·mean(Δh²), applied to a change in the hidden states."""
        count = sum(states.numel() for states in self.hidden)
        return [torch.mul(u, structural / count, out=empty(u.shape, u)) for u in tangents]


class GaussNewtonBatch(Batch):
    def __init__(self, evaluation: Evaluation, params: Parameters) -> None:
        super().__init__(evaluation, params)
        with named_failures():
            self.loss = loss_hessian(evaluation, params)
        check_custom_functions([evaluation.loss, *self.hidden])
        self.roots = [*self.loss.roots, *self.hidden]
        self.jacobian = Chain.find(self.roots, params) or Jacobian(self.roots, params)

    def product(self, vector: Tensor, structural: float) -> Tensor:
        tangents, n = self.jacobian.push(vector), len(self.loss.roots)
        on_hidden = self._hidden_cotangents(tangents[n:], structural)
        return self.jacobian.pull([*self.loss(tangents[:n]), *on_hidden])

    def quadratic(self, vector: Tensor, structural: float) -> Tensor:
        """(Jv)ᵀH(Jv), which needs only the first half of a product."""
        tangents, n = self.jacobian.push(vector), len(self.loss.roots)
        flat = [change.reshape(-1).to(vector.dtype) for change in tangents]
        curved = zip(flat, self.loss(tangents[:n]), strict=False)
        terms = [u.dot(hu.reshape(-1).to(u.dtype)) for u, hu in curved]
        terms += self._hidden_cotangents([change.dot(change) for change in flat[n:]], structural)
        return torch.stack(terms).sum()

    def sample(self, structural: float, generator: torch.Generator) -> list[Tensor]:
        """A random u over the roots, such that Jᵀu has this curvature as covariance."""
        count = sum(states.numel() for states in self.hidden)
        noise = [random_signs(h, generator).mul_((structural / count) ** 0.5) for h in self.hidden]
        return [*self.loss.sample(generator), *noise]


class HessianBatch(Batch):
    def __init__(self, evaluation: Evaluation, params: Parameters) -> None:
        super().__init__(evaluation, params)
        check_custom_functions([evaluation.loss])
        parts = params.grad([evaluation.loss], graph=True)
        slopes = {i: part.to_dense() for i, part in enumerate(parts) if part is not None}
        self.slopes = {i: slope for i, slope in slopes.items() if slope.requires_grad}
        self.jacobian = Jacobian(self.hidden, params)

    def product(self, vector: Tensor, structural: float) -> Tensor:
        parts = self.params.split(vector)
        roots, along = list(self.slopes.values()), [parts[i] for i in self.slopes]
        if self.hidden and structural:
            roots += self.hidden
            along += self._hidden_cotangents(self.jacobian.push(vector), structural)
        return self.params.join(self.params.grad(roots, along)) if roots else self.params.zeros()


B = TypeVar("B", bound=Batch)


class Curvature(Generic[B]):
    """A symmetric matrix over the flattened parameters, at the point where it was made."""

    _linearise: type[B]

    def __init__(self, closure: Closure | Objective | Problem, params: Iterable[Tensor]) -> None:
        self.problem = closure if isinstance(closure, Problem) else Problem(closure, params)
        self.params = self.problem.params
        self.shape = (self.params.size, self.params.size)
        self._versions = [p._version for p in self.params]
        self._kept: B | None = None
        if self.problem.single_batch:
            with torch.enable_grad():
                self._kept = self._linearise(self.problem.evaluate(), self.params)

    def average(self, measure: Callable[[B], Parts]) -> Parts:
        """`measure` over the linearised batches. Several batches are linearised anew each time."""
        if self._versions != [p._version for p in self.params]:
            raise ValueError(
                f"the parameters have changed since this {type(self).__name__} was made"
            )
        with named_failures():
            return self.problem.average(
                lambda each: measure(self._kept or self._linearise(each, self.params))
            )

    def product(self, vector: Tensor, structural: float = 0.0) -> Tensor:
        """The product with a flat vector, with `structural` times the hidden states' penalty."""
        return self.average(lambda batch: [batch.product(vector, structural)])[0]

    def quadratic(self, vector: Tensor, structural: float = 0.0) -> float:
        """vᵀ times the product with v. For Gauss-Newton curvature it is half the work."""
        return float(self.average(lambda batch: [batch.quadratic(vector, structural)])[0])

    def __matmul__(self, other: Tensor) -> Tensor:
        """The product with a flat vector in the parameters' order, or with columns of them."""
        if other.ndim not in (1, 2) or len(other) != self.params.size:
            raise ValueError(
                f"expected a flat vector of {self.params.size} values, one for each parameter, "
                f"got shape {tuple(other.shape)}"
            )
        other = other.detach().to(self.params.device, self.params.dtype)
        if other.ndim == 1:
            return self.product(other.contiguous())
        columns = other.T.contiguous()
        return self.average(lambda b: [torch.stack([b.product(v, 0.0) for v in columns], 1)])[0]

    def dense(self) -> Tensor:
        """The whole matrix, from one product for each parameter."""
        if self.params.size > MAX_DENSE:
            raise ValueError(
                f"{self.params.size:,} parameters are too many for a dense matrix (the limit is "
                f"{MAX_DENSE:,}): use products, diagonal(samples=...) or eigenvalues()"
            )

        def rows(batch: B) -> list[Tensor]:
            matrix = self.problem.origin.new_empty(self.shape)
            for i, row in enumerate(matrix):
                row.copy_(batch.product(self._unit(i), 0.0))
            return [matrix]

        return self.average(rows)[0]

    def diagonal(self, samples: int | None = None, seed: int = 0) -> Tensor:
        """The diagonal: exact, from a product for each parameter, or estimated from `samples`."""
        if samples is not None and samples < 1:
            raise ValueError(f"samples must be at least 1, got {samples}")
        generator = torch.Generator(self.params.device).manual_seed(seed)

        def measure(batch: B) -> list[Tensor]:
            total = self.params.zeros()
            if samples is None:
                for i in range(len(total)):
                    total[i] = batch.product(self._unit(i), 0.0)[i]
            for _ in range(samples or 0):
                total += self._diagonal_sample(batch, generator)
            return [total / (samples or 1)]

        return self.average(measure)[0]

    def eigenvalues(self, k: int = 1) -> Tensor:
        """The k largest eigenvalues, largest first, by SciPy's Lanczos method."""
        from scipy.sparse.linalg import eigsh

        size = self.params.size
        if not 1 <= k <= size:
            raise ValueError(f"k must be between 1 and the {size} parameters, got {k}")
        if size <= max(2 * k + 1, 20):  # Lanczos would take as many products
            return torch.linalg.eigvalsh(self.dense()).flip(0)[:k]
        start = np.random.default_rng(0).standard_normal(size)
        found = eigsh(self.to_scipy(), k, which="LA", v0=start, return_eigenvectors=False)
        return self.problem.origin.new_tensor(np.sort(found)).flip(0)

    def to_scipy(self) -> "LinearOperator":
        from scipy.sparse.linalg import LinearOperator

        def multiply(array: np.ndarray) -> np.ndarray:
            return (self @ torch.from_numpy(np.array(array))).cpu().numpy()

        dtype = np.float64 if self.params.dtype == torch.float64 else np.float32
        return LinearOperator(self.shape, multiply, multiply, multiply, dtype, multiply)

    def _diagonal_sample(self, batch: B, generator: torch.Generator) -> Tensor:
        signs = random_signs(self.problem.origin, generator)  # Hutchinson's estimate
        return signs * batch.product(signs, 0.0)

    def _unit(self, index: int) -> Tensor:
        vector = self.params.zeros()
        vector[index] = 1
        return vector


class GGN(Curvature[GaussNewtonBatch]):
    """The generalised Gauss-Newton matrix JᵀHJ (Schraudolph 2002).

    J is the Jacobian of the outputs, and H the Hessian of the loss in them. Whatever else the
    loss reads, such as a penalty on the weights, adds its exact Hessian.

    >>> G = GGN(lambda: (loss_fn(out := model(x), y), out), model.parameters())
    >>> G @ v
    """

    _linearise = GaussNewtonBatch


class Hessian(Curvature[HessianBatch]):
    """The exact Hessian of the loss (Pearlmutter 1994). The closure may return a bare loss."""

    _linearise = HessianBatch
