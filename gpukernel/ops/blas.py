"""Keeps BLAS to its caller's thread for a while."""

from contextlib import ExitStack
from functools import cached_property
from threading import Lock

from threadpoolctl import ThreadpoolController


class _OneThread:
    """The limit is the whole process's, so the first thread in sets it and the last lifts it."""

    def __init__(self) -> None:
        self.lock, self.inside, self.limit = Lock(), 0, ExitStack()

    @cached_property
    def libraries(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self.lock:
            if not self.inside:
                self.limit.enter_context(self.libraries.limit(limits=1))
            self.inside += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                self.limit.close()


ONE_BLAS_THREAD = _OneThread()
