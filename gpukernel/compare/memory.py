"""How much memory this process holds at its peak, and how much of it is data."""

import ctypes
import gc
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import scipy.sparse as sp

from gpukernel import ops


def restart_peak() -> int:
    """Hand freed memory back, restart the high-water marks, and return the bytes now held."""
    gc.collect()
    with suppress(AttributeError, OSError):  # Only Linux offers these two.
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return psutil.Process().memory_info().rss + ops.restart_peak()


def host_peak_bytes() -> int:
    """The most that this process has held on the host, libraries included."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_bytes() -> int:
    """The host's high-water mark and the accelerator's."""
    return host_peak_bytes() + ops.peak_bytes()


def data_bytes(X: Any) -> int:
    if sp.issparse(X):
        return X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    return X.nbytes if hasattr(X, "nbytes") else sum(map(sys.getsizeof, X))
