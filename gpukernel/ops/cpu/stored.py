"""Reads scattered entries of a stored matrix, to sum them or to copy them."""

import numpy as np

from gpukernel.ops.base import Array, sizes_of, starts_of
from gpukernel.ops.cpu import team
from gpukernel.ops.cpu.blocks import flat
from gpukernel.ops.cpu.jit import entry
from gpukernel.ops.cpu.table import segment_of
from gpukernel.ops.cpu.team import claim
from gpukernel.ops.cpu.vector import get, put

Segments = tuple[Array, np.ndarray]  # Rows, and their `starts`.

PIECE = 2048  # The targets of one task. They and their sums stay in the L1 cache.
ENTRY_COST = 0.7


def weigh(
    K: np.ndarray,
    targets: Segments,
    sources: Segments,
    weights: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    (columns, target_starts), (rows, source_starts) = targets, sources
    sizes = sizes_of(target_starts)
    pieces = starts_of(-(-sizes // PIECE))
    cost = ENTRY_COST * float(sizes @ sizes_of(source_starts)) * len(weights)
    starts = np.stack([target_starts, source_starts, pieces])
    job = (*flat(K), columns, rows, starts, np.ascontiguousarray(weights), out)
    team.run(_weigh, threads, int(pieces[-1]), cost, *job)


def pick(
    K: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray, threads: int
) -> None:
    if out.size:
        team.run(
            _pick, threads, len(rows), ENTRY_COST * out.size, *flat(K), rows, columns, *flat(out)
        )


@entry
def _weigh(
    tickets: np.ndarray,
    thread: int,
    K: np.ndarray,
    stride: int,
    targets: np.ndarray,
    sources: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """The rows of `starts` divide the targets, the sources and the tasks."""
    while True:
        first_task, last_task = claim(tickets, thread)
        if first_task == last_task:
            return
        for task in range(first_task, last_task):
            segment = segment_of(starts[2], task)
            first = starts[0, segment] + (task - starts[2, segment]) * PIECE
            last, end = min(first + PIECE, starts[0, segment + 1]), starts[1, segment + 1]
            for j in range(starts[1, segment], end, 4):
                # Four rows at a time share the reading of a target and the writing of its sum.
                k, m, n = min(j + 1, end - 1), min(j + 2, end - 1), min(j + 3, end - 1)
                a, b = sources[j] * stride, sources[k] * stride
                c, d = sources[m] * stride, sources[n] * stride
                for output in range(len(weights)):
                    line, w = out[output], weights[output]
                    wa, wb, wc, wd = w[j], w[k] * (k > j), w[m] * (m > k), w[n] * (n > m)
                    for i in range(first, last):
                        at = get(targets, i)
                        total = wa * get(K, a + at) + wb * get(K, b + at)
                        total += wc * get(K, c + at) + wd * get(K, d + at)
                        put(line, i, get(line, i) + total)


@entry
def _pick(
    tickets: np.ndarray,
    thread: int,
    K: np.ndarray,
    stride: int,
    rows: np.ndarray,
    columns: np.ndarray,
    out: np.ndarray,
    out_stride: int,
) -> None:
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for i in range(first, last):
            row = rows[i] * stride
            for j in range(len(columns)):
                put(out, i * out_stride + j, get(K, row + get(columns, j)))
