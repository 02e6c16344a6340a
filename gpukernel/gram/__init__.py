"""Gram matrices that are never stored. This layer owns tiles, the memory budget and precision."""

from gpukernel.gram.base import EPSILON, Gram
from gpukernel.gram.build import gram_of

__all__ = ["EPSILON", "Gram", "gram_of"]
