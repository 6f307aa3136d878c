"""Warnings that a run gives once, however many ranks and steps meet their cause."""

import warnings
from collections.abc import Iterable

import torch.distributed as dist


def warn_on_main(message: str) -> None:
    """Warn on global rank 0 only, on behalf of all ranks."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
        warnings.warn(message, stacklevel=2)


class WarnOnce:
    """Warns once for each subject."""

    def __init__(self) -> None:
        self._subjects: set[object] = set()

    def __call__(self, subject: object, message: str, *, on_any_rank: bool = False) -> None:
        """`on_any_rank` is for a cause that rank 0 may never meet."""
        if subject not in self._subjects:
            self._subjects.add(subject)
            if on_any_rank:
                warnings.warn(message, stacklevel=2)
            else:
                warn_on_main(message)

    def about_all(self, subjects: Iterable[object], message: str) -> None:
        """One warning for several subjects that have had none."""
        self._subjects.update(subjects)
        warn_on_main(message)

    def __contains__(self, subject: object) -> bool:
        return subject in self._subjects
