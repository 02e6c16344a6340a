"""Declares Triton kernels, and cuts segments into the pieces that their programs take."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from gpukernel.ops.plain.segments import cut
from gpukernel.ops.plain.transfer import upload


def launched(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` for a function that the host launches.

    Triton compiles again whenever an argument becomes 1 or a multiple of 16. That pays only for
    the `aligned` ones, which it then loads in vectors; the others change from round to round.
    """

    def declare(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        varying = [p.name for p in parameters if p.annotation is not tl.constexpr]
        return triton.jit(function, do_not_specialize=[n for n in varying if n not in aligned])

    return declare


class Pieces(NamedTuple):
    """`segments.cut`, on the host and on the device. Program p takes row p."""

    host: np.ndarray
    device: torch.Tensor


class Cutter:
    """Remembers its last few results: a descent asks for the same ones in every round."""

    def __init__(self, device: torch.device) -> None:
        @lru_cache(maxsize=32)
        def pieces(starts: bytes, span: int) -> Pieces:
            host = cut(np.frombuffer(starts, np.int64), span)
            return Pieces(host, upload(host, device))

        self._pieces = pieces

    def __call__(self, starts: np.ndarray, span: int) -> Pieces:
        return self._pieces(starts.astype(np.int64).tobytes(), span)


@triton.jit
def read_piece(pieces: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's segment, first element and end."""
    piece = pieces + 3 * tl.program_id(0).to(tl.int64)
    return tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)


@triton.jit
def ordered(bits: tl.tensor) -> tl.tensor:
    """Turns the bits of floats into integers in the same order, and back."""
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth
    return bits ^ ((bits >> (WIDTH - 1)) & ((1 << (WIDTH - 1)) - 1))


@triton.jit
def rise_offset(b: tl.tensor, high: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    """What raising b gains, beside -g."""
    return tl.where(b >= high, float("-inf"), tl.where(b >= 0, -epsilon, epsilon))
