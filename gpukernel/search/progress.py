"""Collects a search's outcomes, and shows how far it is and its best cell so far."""

import math
from collections.abc import Mapping, Sequence
from threading import Lock
from typing import Any

import numpy as np
from tqdm import tqdm

from gpukernel.search.scoring import Outcome


def shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def settings(params: Mapping[str, Any]) -> str:
    """A cell's parameters for people, without the names of the steps that they belong to."""
    return ", ".join(f"{k.rpartition('__')[2]}={shown(value)}" for k, value in params.items())


class Progress:
    def __init__(self, folds: int, metric: Any, *, verbose: bool) -> None:
        """`metric` names the score to follow, if there are several."""
        self.folds, self.metric = folds, metric
        self.candidates: list[Mapping[str, Any]] = []
        self.outcomes: list[dict[int, Outcome]] = []
        self._best, self._lock = -math.inf, Lock()
        self._bar = tqdm(desc="search", unit="fit", total=0) if verbose else None

    def expect(self, candidates: Sequence[Mapping[str, Any]]) -> None:
        self.candidates += candidates
        self.outcomes += [{} for _ in candidates]
        if self._bar is not None:
            self._bar.total = len(self.candidates) * self.folds
            self._bar.refresh()

    def add(self, cell: int, fold: int, outcome: Outcome) -> None:
        with self._lock:
            own = self.outcomes[cell]
            own[fold] = outcome
            if self._bar is None:
                return
            if len(own) == self.folds:
                mean = float(np.mean([self._score(each) for each in own.values()]))
                if mean > self._best:
                    self._best = mean
                    text = f"best {mean:.4g} at {settings(self.candidates[cell])}"
                    self._bar.set_postfix_str(text, refresh=False)
            self._bar.update()

    def scores(self) -> np.ndarray:
        """The scores so far, of shape (cells, folds), with NaN for what is missing."""
        scores = np.full((len(self.outcomes), self.folds), np.nan)
        for line, own in zip(scores, self.outcomes, strict=True):
            line[list(own)] = [self._score(outcome) for outcome in own.values()]
        return scores

    def _score(self, outcome: Outcome) -> float:
        scores = outcome["test_scores"]
        if isinstance(scores, dict):
            return scores.get(self.metric, next(iter(scores.values())))
        return scores

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
