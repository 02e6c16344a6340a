"""What a kernel is."""

import numpy as np
import scipy.sparse as sp
import torch
from sklearn.base import BaseEstimator

from gpukernel.ops import Link, Matrix


class Kernel(BaseEstimator):
    """A similarity k(x, z). A subclass states its parameters and writes `tile`."""

    def tile(self, X: torch.Tensor, Z: torch.Tensor) -> torch.Tensor:
        """Return the (len(X), len(Z)) block of the Gram matrix, in the inputs' type."""
        raise NotImplementedError(f"{type(self).__name__} must define tile(X, Z).")

    @property
    def link(self) -> Link | None:
        """The same function in the form that devices fuse, if it has one."""
        return None

    @property
    def positive(self) -> bool:
        """Whether every Gram matrix is known to be positive semi-definite."""
        return False

    def __call__(self, X: Matrix, Z: Matrix | None = None) -> Matrix:
        """The Gram block of X and Z, or of X with itself: a tensor for tensors, else an array."""
        Z = X if Z is None else Z
        if isinstance(X, torch.Tensor):
            return self.tile(X, Z)
        dense = (A.toarray() if sp.issparse(A) else np.asarray(A) for A in (X, Z))
        return self.tile(*(torch.tensor(A, dtype=torch.float64) for A in dense)).numpy()
