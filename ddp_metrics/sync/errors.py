"""The one exception of this package."""


class SyncError(RuntimeError):
    """The ranks did not compute the same metric together: one was absent, or they disagreed on what to compute."""
