"""Runs several fits over one Gram matrix together, each started from a solved neighbour."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from gpukernel.estimators.staged import Request, Stages
from gpukernel.gram import Gram
from gpukernel.ops import sizes_of, starts_of
from gpukernel.solver import Monitor, Program, Solution, solve
from gpukernel.solver.start import seeded


class Seed(NamedTuple):
    """A solved program's variables and answer, and the bound of a row of weight 1 in it."""

    rows: np.ndarray
    b: np.ndarray
    outputs: np.ndarray | None
    bound: float


@dataclass
class Runner:
    """One fit. `seeds` come from its neighbour, by request number; `solved` is for the next."""

    stages: Stages[np.ndarray | None]
    bound: float
    seeds: dict[int, Seed]
    solved: dict[int, Seed] = field(default_factory=dict)
    request: Request | None = None
    sums: np.ndarray | None = None
    failed: bool = False

    def advance(self, solution: Solution | None) -> None:
        """Hand the fit its solution, and take its next request."""
        try:
            self.request = next(self.stages) if solution is None else self.stages.send(solution)
        except StopIteration as end:
            self.request, self.sums = None, end.value
        except ValueError:  # This cell has no model. The others go on.
            self.request, self.failed = None, True


def run_together(
    gram: Gram, runners: Sequence[Runner], monitor: Monitor, *, outputs: bool, seed_bytes: int
) -> None:
    """Run every fit to its end. Each keeps at most `seed_bytes` of its solutions.

    With `outputs`, these include the gradients, which spares the next fit one pass over the data.
    """
    for runner in runners:
        runner.advance(None)
    while batches := list(_compatible(runners)):
        for batch in batches:
            requests = [request for _, request in batch]
            programs = [_started(runner, request) for runner, request in batch]
            wanted = outputs or any(request.outputs for request in requests)
            tol = requests[0].tol
            whole = solve(gram, _joined(programs), tol=tol, monitor=monitor, outputs=wanted)
            if whole.interrupted:
                raise KeyboardInterrupt
            for (runner, request), part in zip(batch, _parts(whole, programs), strict=True):
                kept = len(part.b) + sum(len(seed.b) for seed in runner.solved.values())
                if request.number is not None and 24 * kept <= seed_bytes:
                    seed = Seed(request.program.rows, part.b, part.outputs, runner.bound)
                    runner.solved[request.number] = seed
                runner.advance(part)


def _compatible(runners: Sequence[Runner]) -> Iterator[list[tuple[Runner, Request]]]:
    """The waiting requests, in sets that can be one program."""
    batches = defaultdict(list)
    for runner in runners:
        if (request := runner.request) is not None:
            program = request.program
            batches[request.tol, program.groups, program.epsilon].append((runner, request))
    yield from batches.values()


def _started(runner: Runner, request: Request) -> Program:
    seed = None if request.number is None else runner.seeds.get(request.number)
    if seed is None or not np.array_equal(seed.rows, request.program.rows):
        return request.program
    return seeded(request.program, seed.b, runner.bound / seed.bound, seed.outputs)


def _joined(programs: Sequence[Program]) -> Program:
    if len(programs) == 1:
        return programs[0]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(program, name) for program in programs])
        for name in ("rows", "target", "low", "high")
    }
    starts = starts_of(np.concatenate([sizes_of(program.starts) for program in programs]))
    whole = replace(programs[0], **arrays, starts=starts, start=None, known=None)
    zeros = [(program, np.zeros(len(program.rows))) for program in programs]
    if any(program.start is not None for program in programs):
        whole.start = np.concatenate([zero if p.start is None else p.start for p, zero in zeros])
    if any(program.known is not None for program in programs):
        b, outputs = zip(*(p.known or (zero, zero) for p, zero in zeros), strict=True)
        whole.known = np.concatenate(b), np.concatenate(outputs)
    return whole


def _parts(whole: Solution, programs: Sequence[Program]) -> Iterator[Solution]:
    """Each program's share of every array, be that by variable, by group or by problem."""
    counts = np.array([(len(p.rows), len(p.starts) - 1, p.problems) for p in programs])
    cuts = {int(column.sum()): starts_of(column) for column in counts.T}
    arrays = {f.name: getattr(whole, f.name) for f in fields(whole)}
    arrays = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    for k in range(len(programs)):
        own = {name: a[cuts[len(a)][k] : cuts[len(a)][k + 1]] for name, a in arrays.items()}
        yield replace(whole, **own)
