"""Keeps a block's random draws from shifting those that follow it."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any, TypeAlias

import numpy as np
import torch

from ddp_metrics.inputs import describe

Generator: TypeAlias = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


@contextmanager
def isolated_rng(*generators: Generator) -> Iterator[None]:
    """Restore the global generators of Python, NumPy, torch and the current accelerator on exit, and those given.

    Args:
        generators: Further generators of torch, Python or NumPy, such as the one that shuffles a loader.

    >>> before = torch.get_rng_state()
    >>> with isolated_rng():
    ...     noise = torch.rand(3)
    >>> torch.equal(torch.get_rng_state(), before)
    True
    """
    with ExitStack() as restore:
        for generator in generators:
            restore.callback(restorer(generator))
        for get_state, set_state in global_generators():
            restore.callback(set_state, get_state())
        yield


def global_generators() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """For each, a function that gives its state and one that sets it."""
    found: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (random.getstate, random.setstate),
        (partial(np.random.get_state, legacy=False), np.random.set_state),
        (torch.get_rng_state, torch.set_rng_state),
    ]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        backend, index = torch.get_device_module(accelerator), torch.accelerator.current_device_index()
        found.append((partial(backend.get_rng_state, index), lambda state: backend.set_rng_state(state, index)))
    return found


def digests_of_global_generators() -> list[bytes]:
    states = (get_state() for get_state, _ in global_generators())
    return [
        blake2b(pickle.dumps(state.tolist() if isinstance(state, torch.Tensor) else state), digest_size=8).digest()
        for state in states
    ]


def restorer(generator: Generator) -> Callable[[], object]:
    """A function that puts `generator` back into its present state."""
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, generator.get_state())
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    raise TypeError(
        f"Expected a torch.Generator, a random.Random or a NumPy Generator or RandomState, got {describe(generator)}."
    )
