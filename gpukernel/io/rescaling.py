"""Learn a scaling again on a fold's rows, so that held-out rows have no part in it."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin

from gpukernel.io import scaling


class Rescaler(TransformerMixin, BaseEstimator):
    """Takes rows whose first `columns` have been through a `Scaling` with this `method`.

    Every method is affine, so the result is what learning from the raw rows would give.
    """

    def __init__(self, method: str, columns: int) -> None:
        self.method, self.columns = method, columns

    def fit(self, X: Any, y: Any = None) -> Self:
        method = "standard" if "standard" in self.method else "minmax"
        unshifted = self.method.startswith("divided")
        self.scaling_ = scaling.learn(X[:, : self.columns], method, non_negative=unshifted)
        return self

    def transform(self, X: Any) -> Any:
        if self.scaling_ is None:
            return X
        parts = self.scaling_.apply(X[:, : self.columns]), X[:, self.columns :]
        if sparse.issparse(X):
            return sparse.hstack([sparse.csr_matrix(part) for part in parts], format="csr")
        return np.hstack(parts)
