"""Kernels. `k(X, Z)` is a block of the Gram matrix, and `k(X)` is `k(X, X)`."""

from gpukernel.kernels.base import Kernel
from gpukernel.kernels.vectors import RBF, Linear, Polynomial, Sigmoid

__all__ = ["RBF", "Kernel", "Linear", "Polynomial", "Sigmoid"]
