"""CUDA's `Ops`. Its sizes are reasoned for an H100; docs/cuda.md says how."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from gpukernel.ops.base import Precision, Scan, Table, Variables, starts_of
from gpukernel.ops.link import Link
from gpukernel.ops.plain.device import TorchOps
from gpukernel.ops.plain.scans import SPAN, gathered
from gpukernel.ops.plain.table import TorchTable
from gpukernel.ops.triton import ascent, scans
from gpukernel.ops.triton.jit import Cutter
from gpukernel.ops.triton.points import TritonPoints

SIFT_SPAN = 4096


class TritonOps(TorchOps):
    block_rows = 2016  # Just within a program of 2,048, with room for the worst pair.
    whole_rows = ascent.LARGEST

    def __init__(self, device: torch.device, capability: tuple[int, int]) -> None:
        super().__init__(device)
        self.capability, self.cut = capability, Cutter(device)

    def points(self, table: Table, link: Link, precision: Precision) -> TritonPoints:
        return TritonPoints(self, cast(TorchTable, table), link, precision)

    def scan(self, variables: Variables) -> Scan:
        v, pieces = variables, self.cut(variables.starts, SPAN)
        rise, fall = v.b.new_empty((2, len(v.b)))
        summaries = v.b.new_empty((len(pieces.host), 6))
        if len(summaries):
            arrays = (array.contiguous() for array in (v.b, v.g, v.low, v.high))
            epsilon_bits = int(np.float64(v.epsilon).view(np.int64))
            job = pieces.device, *arrays, epsilon_bits, rise, fall, summaries
            scans.scan[(len(summaries),)](*job, SPAN=SPAN, num_warps=4)
        return gathered(rise, fall, self.host(summaries), pieces.host[:, 0], len(v.starts) - 1)

    def mark_largest(
        self, scores: torch.Tensor, starts: np.ndarray, count: int, marks: torch.Tensor
    ) -> None:
        """A tournament: the winners of each piece go on, until every segment is one piece."""
        if 2 * count > SIFT_SPAN:
            return super().mark_largest(scores, starts, count, marks)
        scores, entrants, options = scores.contiguous(), None, {"SPAN": SIFT_SPAN, "num_warps": 16}
        while count > 0 and starts[-1]:
            pieces = self.cut(starts, SIFT_SPAN)
            segment, first, last = pieces.host.T
            sift, job = scans.sift[(len(segment),)], (pieces.device, scores, entrants, int(count))
            if (segment[1:] > segment[:-1]).all():
                sift(*job, None, marks, **options)
                return
            slots = starts_of(np.minimum(last - first, count))
            entrants = scores.new_full((int(slots[-1]),), -1, dtype=torch.int64)
            sift(*job, self.array(slots), entrants, **options)
            starts = slots[segment.searchsorted(np.arange(len(starts)))]

    def ascend(
        self,
        blocks: Sequence[torch.Tensor],
        variables: Variables,
        goals: np.ndarray,
        limits: np.ndarray,
    ) -> np.ndarray:
        K = max(blocks, key=len)
        if len(K) > ascent.LARGEST:
            return super().ascend(blocks, variables, goals, limits)
        offsets = np.array([(block.data_ptr() - K.data_ptr()) // K.itemsize for block in blocks])
        strides = np.array([block.stride(0) for block in blocks])
        return ascent.run(K, offsets, strides, variables, goals, limits)
