"""What the language-model benchmarks share: the split of a corpus, and a plain torch model."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from benchmarks._harness import data_file
from ravine import text


class Corpus:
    """The first nine tenths as a file to train on, and the last tenth to score."""

    def __init__(self, path: Path, folder: Path) -> None:
        whole = path.read_text(encoding="utf-8-sig")
        cut = len(whole) * 9 // 10
        self.training, self.test, self._folder = whole[:cut], whole[cut:], folder
        (folder / "train.txt").write_text(self.training, encoding="utf-8")

    def train(self, **options) -> text.LanguageModel:
        out = tempfile.mkdtemp(dir=self._folder)
        return text.train(self._folder / "train.txt", out, progress=False, **options)


@contextmanager
def corpus(data: Path | None, name: str) -> Iterator[Corpus]:
    with tempfile.TemporaryDirectory() as folder:
        yield Corpus(data_file(data, f"text/{name}.txt"), Path(folder))


class TorchLSTM(nn.Module):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(tokens, 64), nn.LSTM(64, 256)
        self.output = nn.Linear(256, tokens)

    def loss(self, ids, state=None):
        hidden, state = self.lstm(self.embedding(ids[:-1]), state)
        return nn.functional.cross_entropy(
            self.output(hidden).flatten(0, 1), ids[1:].flatten()
        ), state


def torch_lstm_loss(source: Corpus, vocabulary, lr: float, seconds: float) -> float:
    """Fused Adam with warm-up, linear decay and clipping; state carried over 32 × 32 batches."""
    torch.manual_seed(0)
    model = TorchLSTM(len(vocabulary))
    optimizer = torch.optim.Adam(model.parameters(), lr, (0.9, 0.99), fused=True)
    ids = torch.from_numpy(vocabulary.encode(source.training))
    places = torch.arange(32) * len(ids) // 32 + torch.arange(33)[:, None]
    state, start = None, time.perf_counter()
    while (spent := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = lr * min(0.02 + spent / 0.03, 1 - spent)
        loss, state = model.loss(ids[places % len(ids)], state)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        state, places = tuple(part.detach() for part in state), places + 32

    ids, state, nats = torch.from_numpy(vocabulary.opened(source.test))[:, None], None, 0.0
    with torch.no_grad():
        for i in range(0, len(ids) - 1, 4096):
            loss, state = model.loss(ids[i : i + 4097], state)
            nats += loss.item() * (len(ids[i : i + 4097]) - 1)
    return nats / (len(ids) - 1)
