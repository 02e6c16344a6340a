"""Turns a `device` parameter into `Ops`."""

from typing import Any

import torch
from joblib import effective_n_jobs

from gpukernel.ops.base import Ops
from gpukernel.ops.cpu.device import CpuOps
from gpukernel.ops.cpu.vector import REGISTER_BYTES


def choose(device: Any, X: Any, *, n_jobs: int | None, entries: float, strict: bool = True) -> Ops:
    """The `Ops` for a job of about `entries` kernel entries on the data X.

    Unless `strict`, a device that this machine lacks gives way to the CPU.
    """
    if device is None and isinstance(X, torch.Tensor):
        device = X.device
    if strict and device is not None and str(device) != "cpu":
        raise ValueError(f"device={device!r} is not available. Use device='cpu'.")
    return CpuOps(torch.get_num_threads() if n_jobs is None else effective_n_jobs(n_jobs))


def describe() -> dict[str, Any]:
    """The devices of this machine, and the code that would run on each."""
    return {"cpu": f"Numba, {8 * REGISTER_BYTES}-bit vectors, {torch.get_num_threads()} threads"}
