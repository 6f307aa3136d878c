"""What a metric's methods touch, read from their code, for the shortcuts that must not guess."""

import dis
import inspect
import os
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Final, NamedTuple

import torchmetrics
from torchmetrics import Metric

_TORCHMETRICS: Final = os.path.dirname(torchmetrics.__file__) + os.sep
_UPDATE_COUNT_NAMES: Final = frozenset(("update_count", "_update_count", "update_called"))


def is_from_torchmetrics(function: object) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_TORCHMETRICS)


class MethodCode(NamedTuple):
    functions: tuple[FunctionType, ...]
    """The method, and all of its class's that it may call."""
    names: frozenset[str]
    """Every attribute and global that they name."""

    @property
    def is_all_from_torchmetrics(self) -> bool:
        return all(map(is_from_torchmetrics, self.functions))

    @property
    def reads_update_count(self) -> bool:
        """Also in a function of their module that they call."""
        called = [each.__globals__.get(name) for each in self.functions for name in self.names]
        codes = [code for each in called if isinstance(each, FunctionType) for code in _within(each.__code__)]
        return not _UPDATE_COUNT_NAMES.isdisjoint(self.names.union(*(code.co_names for code in codes)))

    def assigned_attributes(self) -> frozenset[str]:
        return _assigned_by(self.functions)


@lru_cache(maxsize=1024)
def _assigned_by(functions: tuple[FunctionType, ...]) -> frozenset[str]:
    steps = (
        step for function in functions for code in _within(function.__code__) for step in dis.get_instructions(code)
    )
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


@lru_cache(maxsize=1024)
def code_of(kind: type, method: str) -> MethodCode:
    """It does not follow what `torchmetrics.Metric` itself defines, such as `device`."""
    functions, names, waiting = [], {method}, [method]
    while waiting:
        if (name := waiting.pop()) == method or not hasattr(Metric, name):
            for function in _functions_named(kind, name):
                functions.append(function)
                used = {each for code in _within(function.__code__) for each in code.co_names}
                waiting += sorted(used - names)
                names |= used
    return MethodCode(tuple(functions), frozenset(names))


def _functions_named(kind: type, name: str) -> list[FunctionType]:
    """What `self.name` or `super().name` may run."""
    found = [vars(each)[name] for each in kind.__mro__ if name in vars(each)]
    bare = [getattr(each, "fget", None) or getattr(each, "__func__", each) for each in found]
    functions = [each for each in bare if isinstance(each, FunctionType)]
    return [
        each for each in dict.fromkeys([*functions, *map(inspect.unwrap, functions)]) if isinstance(each, FunctionType)
    ]


def _within(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)
