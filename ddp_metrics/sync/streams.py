"""Reads a result from the GPU without waiting for the training that was queued after it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Bookmark:
    """Marks all that has been queued so far on the current stream of each GPU among `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        gpus = [device for device in devices if device.type == "cuda"]
        self._events = {device: torch.cuda.current_stream(device).record_event() for device in gpus}

    def is_reached(self) -> bool:
        return all(event.query() for event in self._events.values())

    def order_current_streams(self) -> None:
        """Make them follow the marked work, in case that ran on other streams."""
        for device, event in self._events.items():
            torch.cuda.current_stream(device).wait_event(event)

    @contextmanager
    def beside_training(self) -> Iterator[None]:
        """A context in which a host read waits for the marked work, and for none that was queued after it."""
        with ExitStack() as streams:
            for device, event in self._events.items():
                _side_stream(device).wait_event(event)
                # Leaving a stream selects the earlier device again. For a rank that never chose one, that alone
                # would take memory on GPU 0.
                streams.enter_context(torch.cuda.device(device))
                streams.enter_context(torch.cuda.stream(_side_stream(device)))
            yield
