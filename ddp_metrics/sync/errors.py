"""The one exception of this package."""


class SyncError(RuntimeError):
    """The ranks did not compute the same metric together: one was absent, or they disagreed on what to compute.

    Args:
        message: Which ranks, what they were doing, and the cure.

    >>> isinstance(SyncError("Rank 1 did not arrive."), RuntimeError)
    True
    """
