"""The buckets of a histogram, each of which stands for a number within 1% of all that it holds.

A number is rounded in integer arithmetic on its bits, so it lands in the same bucket on any device. Between 1 and 2
the grid has steps of 1/64 up to 1.5625, and of 1/32 from there, where those are fine enough. It repeats for each power
of two. Saved states rest on this layout.
"""

from typing import Final

import torch
from torch import Tensor

FINE_STEPS: Final = 36
STEPS: Final = 50
# The magnitudes run from 2**-40 to 2**40. Smaller ones are 0, and larger ones infinite.
POWERS: Final = 40
INFINITE: Final = 2 * POWERS * STEPS + 2

ZERO: Final = INFINITE
NAN: Final = ZERO + INFINITE + 1
"""The last bucket. Those before it ascend from -inf to inf."""
BUCKETS: Final = NAN + 1

# The integers of the same width, the bits of the fraction, and the exponent's bias.
_FORMATS: Final = {torch.float64: (torch.int64, 52, 1023), torch.float32: (torch.int32, 23, 127)}


def bucket_of(values: Tensor) -> Tensor:
    """For float64 or float32 values."""
    integers, fraction_bits, bias = _FORMATS[values.dtype]
    # The exponent and 7 bits of the fraction, which count halves of a fine step.
    leading = (values.abs().view(integers) >> (fraction_bits - 7)).int()
    exponent = leading >> 7
    halves = leading.sub(exponent, alpha=128)
    step = torch.minimum((halves + 1) >> 1, (halves + (2 * FINE_STEPS + 2)) >> 2)
    magnitude = (step.add(exponent, alpha=STEPS) + (1 - (bias - POWERS) * STEPS)).clamp_(0, INFINITE)
    return (magnitude.to(values.dtype).copysign_(values) + ZERO).masked_fill_(values.isnan(), NAN).long()


def number_of(buckets: Tensor, dtype: torch.dtype) -> Tensor:
    """What each bucket before `NAN` stands for."""
    integers, fraction_bits, bias = _FORMATS[dtype]
    magnitude = (buckets - ZERO).abs()
    power = (magnitude - 1) // STEPS
    step = magnitude - 1 - power * STEPS
    leading = (power + bias - POWERS) * 64 + torch.maximum(step, 2 * step - FINE_STEPS)
    numbers = (leading << (fraction_bits - 6)).to(integers).view(dtype)
    return numbers.masked_fill(magnitude == INFINITE, torch.inf) * (buckets - ZERO).sign()
