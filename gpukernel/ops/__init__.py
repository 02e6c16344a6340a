"""The hot primitives, per device. No other layer knows which device it runs on."""

from gpukernel.ops.base import (
    Array,
    Matrix,
    Ops,
    Points,
    Precision,
    Scan,
    Table,
    Variables,
    one_segment,
    sizes_of,
    starts_of,
    starts_within,
)
from gpukernel.ops.devices import choose, describe, peak_bytes, restart_peak
from gpukernel.ops.link import Link

__all__ = [
    "Array",
    "Link",
    "Matrix",
    "Ops",
    "Points",
    "Precision",
    "Scan",
    "Table",
    "Variables",
    "choose",
    "describe",
    "one_segment",
    "peak_bytes",
    "restart_peak",
    "sizes_of",
    "starts_of",
    "starts_within",
]
