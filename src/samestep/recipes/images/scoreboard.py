"""What becomes of an evaluation: rows in metrics.jsonl, and the accuracy by class at the end."""

from typing import Any

import samestep
from samestep.recipes.terminal import harmless


class Scoreboard:
    def __init__(self, run: samestep.Run, classes: tuple[str, ...]) -> None:
        self._run, self._classes = run, classes
        self._scores: dict[str, Any] = {}
        self._scored_at: int | None = None

    @property
    def is_current(self) -> bool:
        return self._scored_at == self._run.steps

    def log(self, scores: dict[str, Any]) -> None:
        run = self._run
        self._scores, self._scored_at = scores, run.steps
        # A finished run that is started again evaluates for its report, and has these rows already.
        if run.state.get("evaluated at") != run.steps:
            run.state["evaluated at"] = run.steps
            labels, predictions = scores["labels"], scores["predictions"]
            run.log_confusion("test/confusion", labels, predictions, self._classes)
            run.log({name: value for name, value in scores.items() if name.startswith("test/")})

    def report(self) -> None:
        names = [harmless(name) for name in self._classes]
        width = max(map(len, names))
        labels = self._scores["labels"]
        hits = labels[labels == self._scores["predictions"]]
        counts = (each.bincount(minlength=len(names)) for each in (hits, labels))
        self._run.print("accuracy by class:")
        for name, right, seen in zip(names, *counts, strict=True):
            accuracy = f"{right / seen:6.1%}" if seen else "no test images"
            self._run.print(f"  {name:<{width}}  {accuracy}")
        self._run.print(f"test accuracy: {self._scores['test/accuracy']:.2%}")
