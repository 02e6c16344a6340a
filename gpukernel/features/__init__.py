"""Explicit feature maps: transformers whose inner products are a kernel's, or close to them."""

from gpukernel.features.base import FeatureMap
from gpukernel.features.sampled import Nystroem, RandomFourier
from gpukernel.features.series import PolynomialMap, TaylorMap

__all__ = ["FeatureMap", "Nystroem", "PolynomialMap", "RandomFourier", "TaylorMap"]
