"""The processes that torchrun started, over `torch.distributed`: gloo on the host, NCCL on CUDA."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, cached_property
from typing import Any

import torch
import torch.distributed as dist

from gpukernel.ops.base import T

PATIENCE = timedelta(minutes=10)  # For a rank that is frozen or cut off, rather than dead.
LONG_PATIENCE = timedelta(days=7)  # For a rank that has work of its own, of any length.


class RankError(ConnectionError):
    """Another rank has died, failed or fallen out of step, so this one cannot go on."""


class Ranks:
    """Every rank must make the same calls, in the same order."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Groups of our own leave the caller's free, whichever backend that has.
        with self._contact():
            self._host = dist.new_group(backend="gloo", timeout=PATIENCE)
            self._patient = dist.new_group(backend="gloo", timeout=LONG_PATIENCE)
        self.rounds = self.bytes = 0  # Of `gather`, and what it has brought this rank.

    @cached_property
    def _cuda(self) -> Any:
        return dist.new_group(backend="nccl", timeout=PATIENCE)

    @contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0].rpartition("] ")[2][:120]
            raise RankError(
                f"Rank {self.rank} of {self.size} has lost another rank, which has died or stopped "
                f"answering. Start all of them again; a checkpoint resumes. torch said: {cause}"
            ) from error

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's vector, as the rows of a matrix. They must have the same length."""
        out = values.new_empty((self.size, len(values)))
        with self._contact():
            if values.is_cuda:
                dist.all_gather(list(out), values, self._cuda)
            else:
                out[self.rank] = values
                self._swap(out)
        self.rounds, self.bytes = self.rounds + 1, self.bytes + out.nbytes - values.nbytes
        return out

    def _swap(self, out: torch.Tensor) -> None:
        """Send this rank's row to every other, which is quicker than gloo's ring and its queue."""
        others = [rank for rank in range(self.size) if rank != self.rank]
        works = [self._host.recv([out[rank]], rank, 0) for rank in others]
        works += [self._host.send([out[self.rank]], rank, 0) for rank in others]
        for work in works:
            work.wait()

    def exchange(self, value: T, *, patient: bool = False) -> list[T]:
        """Every rank's value."""
        values: list[Any] = [None] * self.size
        with self._contact():
            dist.all_gather_object(values, value, self._patient if patient else self._host)
        return values

    def raise_any(self, error: BaseException | None) -> None:
        """If any rank has an error, raise one on all of them."""
        bad_input = isinstance(error, ValueError | TypeError | OSError)
        text = f"{error}" if bad_input else f"{error!r}"
        reports = self.exchange(error and (bad_input, text), patient=True)
        if error is not None:
            raise error
        for rank, report in enumerate(reports):
            if report:
                raise (ValueError if report[0] else RankError)(f"Rank {rank} failed: {report[1]}")

    def together(self, work: Callable[[], T]) -> T:
        """work(), which uses no other rank, and whose failure on one is a failure on all."""
        try:
            result = work()
        except Exception as error:
            self.raise_any(error)
        self.raise_any(None)
        return result


def join() -> Ranks | None:
    """The ranks of this job, or None if this process is alone."""
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return None
        if torch.cuda.is_available():
            local = int(os.environ.get("LOCAL_RANK", 0))
            torch.cuda.set_device(local % torch.cuda.device_count())
        dist.init_process_group("gloo", timeout=PATIENCE)
        atexit.register(_leave)
    return _ranks_of(dist.group.WORLD) if dist.get_world_size() > 1 else None


@cache
def _ranks_of(world: Any) -> Ranks:
    return Ranks()


def _leave() -> None:
    _ranks_of.cache_clear()
    with suppress(AssertionError, ValueError):  # The caller has done it already.
        dist.destroy_process_group()
