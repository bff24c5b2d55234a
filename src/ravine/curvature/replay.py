"""Running a forward pass again as it ran the first time."""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_pre_hook

from ravine.nn import scanned


@dataclass
class _Buffer:
    """A module's buffer at one moment."""

    module: nn.Module
    name: str
    tensor: Tensor
    value: Tensor

    @classmethod
    def of(cls, module: nn.Module, name: str) -> "_Buffer":
        tensor = module.get_buffer(name)
        return cls(module, name, tensor, tensor.detach().clone())

    def changed(self) -> bool:
        now = self.module.get_buffer(self.name)
        return now is not self.tensor or not torch.equal(now, self.value)

    def restore(self) -> None:
        self.tensor.data.copy_(self.value)  # through .data, so that kept graphs stay valid
        setattr(self.module, self.name, self.tensor)


@contextmanager
def _plain_attention(device: torch.device) -> Iterator[None]:
    """Attention from ordinary operations: the fused kernels have no second derivative."""
    if device.type != "cpu":
        with sdpa_kernel(SDPBackend.MATH):
            yield
        return
    # The CPU has one fused kernel, and this switch takes a tenth of the time.
    before = torch.backends.cuda.flash_sdp_enabled()
    try:
        torch.backends.cuda.enable_flash_sdp(False)
        yield
    finally:
        torch.backends.cuda.enable_flash_sdp(before)


def _uncompiled() -> AbstractContextManager[Any]:
    """What `torch.compile` makes has no second derivative either."""
    return torch.compiler.set_stance("force_eager") if _may_compile() else nullcontext()


def _may_compile() -> bool:
    return "torch._dynamo" in sys.modules


def _allow_global_hooks() -> None:
    """A compiled module warns that it calls them twice, which does ours no harm."""
    message = "Using `torch.compile.module.` when there are global hooks"
    if not any(text and text.pattern == message for _, text, *_ in warnings.filters):
        warnings.filterwarnings("ignore", message)  # once: each call lets old warnings repeat


class Replay:
    """Gives every pass the random numbers and module buffers that the first one found.

    So dropout keeps one mask. Only the first pass leaves a trace, so BatchNorm's running
    statistics move once. `twice_differentiable` picks kernels with second derivatives.
    """

    def __init__(self, device: torch.device, twice_differentiable: bool = True) -> None:
        self._device, self._twice_differentiable = device, twice_differentiable
        self._random: list[Tensor] = []
        self._buffers: list[_Buffer] = []
        self._recurrent = twice_differentiable

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with (
            self._repeat() if self._random else self._record(),
            torch.enable_grad(),  # a closure may call autograd.grad
            _plain_attention(self._device) if self._twice_differentiable else nullcontext(),
            _uncompiled() if self._twice_differentiable else nullcontext(),
            scanned() if self._recurrent else nullcontext() as scan,
        ):
            yield
            self._recurrent = scan is not None and scan.used

    def undo(self) -> None:
        """Take back what the first pass did to buffers."""
        for buffer in self._buffers:
            buffer.restore()

    @contextmanager
    def _record(self) -> Iterator[None]:
        self._random = self._random_state()
        seen, thread = set(), threading.get_ident()

        def note_buffers(module: nn.Module, _: Any) -> None:
            if module._buffers and module not in seen and threading.get_ident() == thread:
                seen.add(module)
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
                        self._buffers.append(_Buffer.of(module, name))

        if _may_compile():
            _allow_global_hooks()
        with register_module_forward_pre_hook(note_buffers):
            yield
        self._buffers = [buffer for buffer in self._buffers if buffer.changed()]

    @contextmanager
    def _repeat(self) -> Iterator[None]:
        random = self._random_state()
        buffers = [_Buffer.of(each.module, each.name) for each in self._buffers]
        try:
            self._restore(self._random, self._buffers)
            yield
        finally:
            self._restore(random, buffers)

    def _random_state(self) -> list[Tensor]:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        accelerator = torch.get_device_module(self._device)
        return [torch.get_rng_state(), accelerator.get_rng_state(self._device)]

    def _restore(self, random: list[Tensor], buffers: list[_Buffer]) -> None:
        torch.set_rng_state(random[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(random[1], self._device)
        for buffer in buffers:
            buffer.restore()
