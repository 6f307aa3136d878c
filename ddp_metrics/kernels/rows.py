"""The row of float64 cells that an update is folded into. Every path agrees on this layout."""

from typing import Final

from torch import Tensor

from ddp_metrics.kernels.buckets import BUCKETS

# The share of the totals that survives an update: 1 adds, 0 replaces, and anything between decays.
KEEP: Final = 0
# 1 for a row that tracks its largest value, -1 for its smallest, else 0.
SIGN: Final = 1
# A reset zeroes all that follows these two.
SETTINGS: Final = 2
# The finished programs of a running GPU launch; 0 between launches.
TICKET: Final = 2
# Updates of no weight postpone their decay, or a long run of them would fade the totals to 0 / 0. AGE counts them,
# and FADE is the decay that they owe while AGE is above 0.
FADE: Final = 3
AGE: Final = 4
# The number of NaNs, and the largest other value times SIGN: of the latest update, and of all.
STEP_NANS: Final = 5
STEP_PEAK: Final = 6
NANS: Final = 7
PEAK: Final = 8
# The sum, the count and the number of non-finite values: of the latest update, and of all. The totals come last, so
# that a window of them can follow, and be shifted along with them.
STEP: Final = slice(10, 13)
TOTAL: Final = slice(13, 16)
ROW: Final = 16

# After its row, a table may keep the bytes of text or a histogram: of the latest update, and of all.
STEP_BYTES: Final = ROW
BYTES: Final = ROW + 1
STEP_HISTOGRAM: Final = slice(ROW, ROW + BUCKETS)
HISTOGRAM: Final = slice(ROW + BUCKETS, ROW + 2 * BUCKETS)


def cells_of(data: Tensor) -> "memoryview[float]":
    """The cells of a flat CPU tensor as Python floats, which are many times cheaper to update than tensors."""
    return data.numpy().data.cast("B").cast("d")
