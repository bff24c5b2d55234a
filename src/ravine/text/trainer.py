"""Training a language model, from text files to a folder."""

import logging
import os
from dataclasses import replace
from typing import Any

import torch

from ravine import linalg, ranks
from ravine.text.files import Paths, listed
from ravine.text.folder import Folder
from ravine.text.learners import Learner, StreamLearner, WindowLearner
from ravine.text.model import LanguageModel
from ravine.text.network import Network
from ravine.text.plan import Plan
from ravine.text.recipe import SECOND_ORDER, Job
from ravine.text.source import Source
from ravine.text.vocabulary import LEVELS, Vocabulary
from ravine.training import History, Interrupted, fit
from ravine.training.budget import Budget
from ravine.training.randomness import seeded

log = logging.getLogger(__name__)
log.addFilter(lambda _: not ranks.index())

_USUAL_BUDGET = Budget(seconds=60)
_VOCABULARY = 50_000


def train(
    files: Paths = (),
    out: str | os.PathLike[str] = "model",
    *,
    model: str | None = None,
    optimizer: str | None = None,
    level: str | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    valid: Paths | None = None,
    resume: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    encoding: str | None = None,
    size: int | None = None,
    layers: int | None = None,
    factors: int | None = None,
    vocabulary: int | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> LanguageModel:
    """Train on text files or folders, and keep the weights with the best validation loss in `out`.

    Whatever is not given follows from the corpus and the budget, which is 60 seconds by default.

    Args:
        files: With none, the English of Python's own help pages.
        out: A folder that holds no model yet, unless `resume` is set.
        model: "lstm" (the default), "mlstm", "gru", "mrnn" (the default for "hf") or "rnn".
        optimizer: One of `optim.NAMES`; "muon" by default.
        level: "char" (the default) or "word".
        seconds: The budget. With `resume`, further seconds, unless the same run is unfinished.
        steps: The budget. With `resume` on the same text, it includes the steps taken before.
        valid: Validation text. Without it, a little of the training text is held out.
        resume: Go on exactly where the run in `out` stopped or, given another text or optimizer,
            from its best weights, with any new tokens added.
        seed: Of the first weights, the dropout and the order of the text.
        device: A GPU by default, where there is one.
        encoding: Of the files; UTF-8 by default.
        size: Hidden units in each layer.
        layers: How many recurrent layers; one by default.
        factors: Of a multiplicative model; as many as `size` by default.
        vocabulary: The most tokens to keep, 50,000 by default. Rarer ones read as unknown.
        progress: Whether to show a bar on stderr; by default, only on a terminal.
        **settings: `lr`, `weight_decay`, `dropout`, `batch_size` and `sequence_length`.
    """
    if seconds is not None and steps is not None:
        raise ValueError("give seconds or steps, not both")
    asked = None if seconds is None and steps is None else Budget(steps=steps, seconds=seconds)
    shape = _given(model=model and model.lower(), size=size, layers=layers, factors=factors)
    settings = _given(optimizer=optimizer and optimizer.lower(), **settings)
    ranks.join()
    folder, target = Folder(out), _device(device)
    earlier, known = _earlier(folder, resume, level, shape)

    source = Source(listed(files), listed(valid or ()), encoding or "utf-8")
    if earlier and not source.files:
        source = replace(earlier.source, **_given(valid=source.valid or None, encoding=encoding))
    most = _most_tokens(vocabulary, known)
    corpus = source.read(known, most, folder.path, seen=earlier and earlier.digest)
    split = source.split(corpus)
    digests, tokens = (corpus.digest, split.digest), len(corpus.vocabulary)

    with seeded(seed, target):
        same_run = earlier and earlier.goes_on(digests, settings) and folder.checkpoint.exists()
        if earlier and same_run:
            plan = replace(earlier.extended(asked, folder), source=source)
            network = Network(folder.read()[0], tokens)
        else:
            asked = asked or (earlier.asked if earlier else _USUAL_BUDGET)
            name = settings.pop("optimizer", earlier.recipe.optimizer if earlier else "muon")
            job = Job(split.tokens, tokens, asked, name, sum(ranks.gather(torch.get_num_threads())))
            if earlier and folder.weights.exists():
                network = folder.load()[0].grown(tokens)
            else:
                network = Network(job.architecture(**shape), tokens)
                network.output.start_from(torch.from_numpy(corpus.counts).float())
            plan = Plan(source, *digests, job.recipe(network.architecture, settings), asked, asked)
        kind = WindowLearner if plan.recipe.optimizer in SECOND_ORDER else StreamLearner
        learner = kind(network.to(target), split, corpus.counts, plan.recipe)
        arguments = learner.arguments() | plan.budget.limits | {"progress": progress}

        # Every refusal comes before this point, where the folder first changes.
        folder.describe(network, corpus.vocabulary, plan.stored(folder), new_run=not same_run)
        log.info("%s; %s tokens to learn", network.summary(known.unit), f"{split.tokens:,}")
        history = _fit(learner, arguments, folder, corpus.vocabulary)
    trained = LanguageModel(learner.best.cpu().eval(), corpus.vocabulary, folder)
    trained.history = history
    return trained


def _fit(
    learner: Learner, arguments: dict[str, Any], folder: Folder, vocabulary: Vocabulary
) -> History:
    def validate() -> float:
        loss = learner.validate()
        if learner.keep_if_best(loss):
            folder.save(learner.best, vocabulary)
        return loss

    try:
        with linalg.medium_precision():
            learner.keep_if_best(learner.validate())
            history = fit(
                learner,
                validation=validate,
                validate_every=learner.recipe.validate_every,
                callback=learner.after_step,
                checkpoint=folder.checkpoint,
                **arguments,
            )
    except Interrupted:
        # The best in the checkpoint stays as it is, or a break would change the run's outcome.
        better = learner.validate() < learner.best_loss
        folder.save(learner.average if better else learner.best, vocabulary)
        raise
    folder.save(learner.best, vocabulary)
    log.info(
        "%s steps in %.1f s; best validation loss %.3f nats a token; saved in %s",
        *(f"{history.steps:,}", history.elapsed, learner.best_loss, folder.path),
    )
    return history


def _earlier(
    folder: Folder, resume: bool, level: str | None, shape: dict[str, Any]
) -> tuple[Plan | None, Vocabulary]:
    """The run that the folder holds, if any, and the vocabulary to start from."""
    if level is not None and level not in LEVELS:
        raise ValueError(f"unknown level {level!r}; choose from {', '.join(LEVELS)}")
    if not folder.holds_model():
        if resume:
            log.info("%s holds no model to resume, so this is a new one", folder.path)
        return None, LEVELS[level or "char"]()
    if not resume:
        raise ValueError(f"{folder.path} already holds a model: add --resume, or change --out")
    architecture, vocabulary, _ = folder.read()
    found = vars(architecture) | {"level": vocabulary.level}
    for name, value in (shape | _given(level=level)).items():
        if value != found[name]:
            raise ValueError(f"the model in {folder.path} has {name} {found[name]}, not {value}")
    return Plan.read(folder), vocabulary


def _most_tokens(given: int | None, known: Vocabulary) -> int:
    if given is not None and given < 2:
        raise ValueError(f"vocabulary must be at least 2, not {given}")
    return given or max(_VOCABULARY, len(known) + _VOCABULARY // 5)


def _device(device: str | torch.device | None) -> torch.device:
    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}"
        torch.cuda.set_device(device)
    try:
        return torch.empty(0, device=device or "cpu").device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use --device {device}: {str(error).splitlines()[0]}") from None


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
