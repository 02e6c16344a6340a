"""The kernels that devices can fuse: a fixed function of one dot product."""

import math
from typing import Any, NamedTuple

POWER, EXP2, TANH = range(3)


class Link(NamedTuple):
    """k(x, z) = f(u . v + h(u) + h(v)), with u = scale x, v = scale z and h(u) = a |u|^2 + c.

    f is t^degree, 2^t or tanh(t).
    """

    function: int
    scale: float
    norm_weight: float = 0.0  # a
    constant: float = 0.0  # c
    degree: int = 1

    @classmethod
    def gaussian(cls, gamma: float) -> "Link":
        """exp(-gamma |x - z|^2)."""
        return cls(EXP2, math.sqrt(2 * gamma / math.log(2)), -0.5)

    @classmethod
    def power(cls, degree: int, gamma: float, coef0: float) -> "Link":
        """(gamma x . z + coef0)^degree."""
        return cls(POWER, math.sqrt(gamma), 0.0, coef0 / 2, int(degree))

    @classmethod
    def tanh(cls, gamma: float, coef0: float) -> "Link":
        """tanh(gamma x . z + coef0)."""
        return cls(TANH, math.sqrt(gamma), 0.0, coef0 / 2)

    @property
    def stationary(self) -> bool:
        """Whether k depends on x - z alone, so that rows may be shifted."""
        return self.norm_weight == -0.5

    @property
    def linear(self) -> bool:
        return self.function == POWER and self.degree == 1 and self.constant == 0

    def finish(self, t: Any, xp: Any) -> Any:
        """f(t), for an array of NumPy's or torch's."""
        if self.function == POWER:
            return t**self.degree
        return xp.exp2(t) if self.function == EXP2 else xp.tanh(t)
