"""Lets a fit end in good order on a signal: with its checkpoint saved, and its ranks together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpukernel.solver import Monitor
from gpukernel.solver.team import TeamMonitor


@contextmanager
def deferred(monitor: Monitor, *, saves: bool) -> Iterator[None]:
    """Make SIGTERM act as Ctrl-C does if the fit `saves`, and pass it on afterwards.

    One of several ranks only notes a signal, so that all of them can stop at the same step.
    A second signal stops it at once.
    """
    team = monitor if isinstance(monitor, TeamMonitor) else None
    wanted = [signal.SIGTERM] * saves + [signal.SIGINT] * bool(team)
    if threading.current_thread() is not threading.main_thread():
        wanted = []
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if team is None or len(received) > 1:
            raise KeyboardInterrupt
        team.signalled = True

    heard = (n for n in wanted if signal.getsignal(n) not in (None, signal.SIG_IGN))
    handlers = {number: signal.signal(number, note) for number in heard}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(max(received))
