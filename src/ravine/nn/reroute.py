"""Run torch's own RNN, GRU and LSTM on ravine's scan."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ravine.nn import cells
from ravine.nn.cells import Cell, Weights
from ravine.nn.scan import scan

_CELLS: dict[Callable[..., Any], Cell] = {
    torch.rnn_tanh: cells.RNN_TANH,
    torch.rnn_relu: cells.RNN_RELU,
    torch.gru: cells.GRU,
    torch.lstm: cells.LSTM,
}


class scanned(TorchFunctionMode):
    """Within `with scanned():`, torch's recurrent layers give the same results from the scan.

    That makes them twice differentiable, and their Gauss-Newton products fast. An LSTM with
    `proj_size` stays with torch. `used` tells whether any recurrent layer was called.
    """

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cell = _CELLS.get(func)
        if cell is None or kwargs:
            return func(*args, **(kwargs or {}))
        self.used = True
        packed = not isinstance(args[3], bool)
        if packed:
            x, sizes, state, flat, has_bias, layers, dropout, training, both_ways = args
        else:
            x, state, flat, has_bias, layers, dropout, training, both_ways, batch_first = args
        state = [state] if isinstance(state, Tensor) else state
        if state[0].shape != state[-1].shape:
            return func(*args)  # torch runs projections as plain operations on the CPU

        each = 4 if has_bias else 2
        weights = [Weights(*flat[i : i + each]) for i in range(0, len(flat), each)]
        x, state = x.to(flat[0].dtype), [part.to(flat[0].dtype) for part in state]  # for autocast
        runs = _runs(x, sizes) if packed else [x.transpose(0, 1) if batch_first else x]
        lasts: list[list[Tensor]] = []
        for layer in range(layers):
            if layer:
                runs = [torch.dropout(run, dropout, training) for run in runs]
            outputs = []
            for sweep in (_forwards, _backwards)[: 1 + both_ways]:
                i = len(lasts)
                output, last = sweep(cell, runs, [part[i] for part in state], weights[i])
                outputs.append(output)
                lasts.append(last)
            runs = [_join(sides, 2) for sides in zip(*outputs, strict=True)]

        if packed:
            states = _join([run.flatten(0, 1) for run in runs], 0)
        else:
            states = runs[0].transpose(0, 1) if batch_first else runs[0]
        return states, *(torch.stack(parts) for parts in zip(*lasts, strict=True))


def _runs(packed: Tensor, batch_sizes: Tensor) -> list[Tensor]:
    """A packed sequence as stretches of time, each (T, B, features), with B falling."""
    shapes = [(len(list(steps)), size) for size, steps in itertools.groupby(batch_sizes.tolist())]
    runs = packed.split([length * size for length, size in shapes])
    return [run.unflatten(0, shape) for run, shape in zip(runs, shapes, strict=True)]


def _forwards(
    cell: Cell, runs: Sequence[Tensor], state: list[Tensor], weights: Weights
) -> tuple[list[Tensor], list[Tensor]]:
    """Sequences that a run leaves out keep their state."""
    outputs = []
    for run in runs:
        size = run.shape[1]
        if size == len(state[0]):
            output, state = scan(cell, run, state, [weights])
        else:
            output, last = scan(cell, run, [part[:size] for part in state], [weights])
            state = [torch.cat([new, old[size:]]) for new, old in zip(last, state, strict=True)]
        outputs.append(output)
    return outputs, state


def _backwards(
    cell: Cell, runs: Sequence[Tensor], state: list[Tensor], weights: Weights
) -> tuple[list[Tensor], list[Tensor]]:
    outputs, last = _forwards(cell, [run.flip(0) for run in reversed(runs)], state, weights)
    return [output.flip(0) for output in reversed(outputs)], last


def _join(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)
