"""How a run was set up, which is what `--resume` needs besides the checkpoint."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from ravine.text.folder import Folder
from ravine.text.recipe import Recipe
from ravine.text.source import Source
from ravine.training import History, checkpoint
from ravine.training.budget import Budget


@dataclass(frozen=True)
class Plan:
    source: Source
    digest: int  # of the training text
    validation_digest: int
    recipe: Recipe
    asked: Budget  # by the latest command
    budget: Budget  # of the whole run

    def stored(self, folder: Folder) -> dict[str, Any]:
        return asdict(self) | {"source": self.source.stored(folder.path)}

    @classmethod
    def read(cls, folder: Folder) -> Self:
        stored = folder.read()[2]
        try:
            parts: dict[str, Any] = {
                "source": Source.from_stored(stored["source"], folder.path),
                "recipe": Recipe(**stored["recipe"]),
                "asked": Budget(**stored["asked"]),
                "budget": Budget(**stored["budget"]),
            }
            return cls(**stored | parts)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{folder.description} is damaged: {error!r}") from None

    def goes_on(self, digests: tuple[int, int], settings: dict[str, Any]) -> bool:
        """Whether a command with this text and these settings is the same run."""
        recipe = asdict(self.recipe)
        return digests == (self.digest, self.validation_digest) and recipe | settings == recipe

    def extended(self, asked: Budget | None, folder: Folder) -> Self:
        """Steps count the whole run. Seconds are added, unless they repeat an unfinished run's."""
        history, asked = History(), asked or self.asked
        checkpoint.load(folder.checkpoint, {"history": history})
        if asked.steps and asked.steps < history.steps:
            raise ValueError(
                f"{folder.path} has had {history.steps} steps already, and --steps counts those too"
            )
        if asked.steps:
            return replace(self, asked=asked, budget=asked)
        if asked == self.asked and history.progress < 1:
            return self
        budget = Budget(seconds=history.elapsed + (asked.seconds or 0))
        return replace(self, asked=asked, budget=budget)
