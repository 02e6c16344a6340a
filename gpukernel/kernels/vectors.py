"""Kernels on vectors."""

from dataclasses import dataclass

import torch

from gpukernel.kernels.base import Kernel
from gpukernel.ops import Link


@dataclass(eq=False)
class Linear(Kernel):
    """k(x, z) = x . z."""

    def tile(self, X: torch.Tensor, Z: torch.Tensor) -> torch.Tensor:
        return X @ Z.T

    @property
    def link(self) -> Link:
        return Link.power(1, 1.0, 0.0)

    @property
    def positive(self) -> bool:
        return True


@dataclass(eq=False)
class Polynomial(Kernel):
    """k(x, z) = (gamma x . z + coef0)^degree."""

    degree: int = 3
    gamma: float = 1.0
    coef0: float = 0.0

    def tile(self, X: torch.Tensor, Z: torch.Tensor) -> torch.Tensor:
        return (self.gamma * (X @ Z.T) + self.coef0) ** self.degree

    @property
    def link(self) -> Link:
        return Link.power(self.degree, self.gamma, self.coef0)

    @property
    def positive(self) -> bool:
        return self.coef0 >= 0


@dataclass(eq=False)
class RBF(Kernel):
    """k(x, z) = exp(-gamma |x - z|^2)."""

    gamma: float = 1.0

    def tile(self, X: torch.Tensor, Z: torch.Tensor) -> torch.Tensor:
        distances = torch.cdist(X, Z, compute_mode="donot_use_mm_for_euclid_dist")
        return torch.exp(-self.gamma * distances**2)

    @property
    def link(self) -> Link:
        return Link.gaussian(self.gamma)

    @property
    def positive(self) -> bool:
        return True


@dataclass(eq=False)
class Sigmoid(Kernel):
    """k(x, z) = tanh(gamma x . z + coef0). It is not positive semi-definite in general."""

    gamma: float = 1.0
    coef0: float = 0.0

    def tile(self, X: torch.Tensor, Z: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.gamma * (X @ Z.T) + self.coef0)

    @property
    def link(self) -> Link:
        return Link.tanh(self.gamma, self.coef0)
