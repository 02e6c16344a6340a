"""How this package's Numba code is compiled and cached.

Compiled code releases the GIL and never allocates: callers hand it every buffer, so the memory
budget is kept in Python.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:10]


def entry(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep its machine code on disk."""
    # Numba notices a change only in a function's own file, but names its cache by this name.
    function.__qualname__ += f"_{_DIGEST}"
    compiled = njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # No folder is writable: each process compiles for itself.
        compiled.enable_caching()
    return compiled


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls."""
    return njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Like `inner`, for a function that must become part of its caller's loop."""
    return njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def summing(function: Callable[..., Any]) -> Any:
    """Like `inner`, with leave to reorder sums so that they vectorise."""
    return njit(no_cpython_wrapper=True, fastmath={"reassoc", "contract"}, **_OPTIONS)(function)


class _Notice(event.Listener):
    """Says why a first call is slow. Numba sends no event for code that it finds on disk."""

    told = False

    def on_start(self, compilation: Any) -> None:
        if not self.told and compilation.data["dispatcher"].__module__.startswith(__package__):
            self.told = True
            print("gpukernel: compiling for this processor (first use only)", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _Notice())
