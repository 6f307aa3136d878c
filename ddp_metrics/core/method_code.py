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
    """The method, and all methods of its class that it may call."""
    names: frozenset[str]
    """Every attribute and global that they name."""

    @property
    def is_all_from_torchmetrics(self) -> bool:
        return all(map(is_from_torchmetrics, self.functions))

    @property
    def reads_update_count(self) -> bool:
        """Whether the methods read the update count, directly or in a global function that they call."""
        called = [function.__globals__.get(name) for function in self.functions for name in self.names]
        codes = [code for callee in called if isinstance(callee, FunctionType) for code in _within(callee.__code__)]
        return not _UPDATE_COUNT_NAMES.isdisjoint(self.names.union(*(code.co_names for code in codes)))

    def assigned_attributes(self) -> frozenset[str]:
        return _assigned_by(self.functions)


@lru_cache(maxsize=1024)
def _assigned_by(functions: tuple[FunctionType, ...]) -> frozenset[str]:
    instructions = (
        instruction
        for function in functions
        for code in _within(function.__code__)
        for instruction in dis.get_instructions(code)
    )
    return frozenset(instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR")


@lru_cache(maxsize=1024)
def code_of(kind: type, method: str) -> MethodCode:
    """The code that a method may run, leaving out what `torchmetrics.Metric` itself defines, such as `device`."""
    functions, names, waiting = [], {method}, [method]
    while waiting:
        if (name := waiting.pop()) == method or not hasattr(Metric, name):
            for function in _functions_named(kind, name):
                functions.append(function)
                used = {used_name for code in _within(function.__code__) for used_name in code.co_names}
                waiting += sorted(used - names)
                names |= used
    return MethodCode(tuple(functions), frozenset(names))


def _functions_named(kind: type, name: str) -> list[FunctionType]:
    """What `self.name` or `super().name` may run."""
    found = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
    bare = [getattr(attribute, "fget", None) or getattr(attribute, "__func__", attribute) for attribute in found]
    functions = [function for function in bare if isinstance(function, FunctionType)]
    return [
        function
        for function in dict.fromkeys([*functions, *map(inspect.unwrap, functions)])
        if isinstance(function, FunctionType)
    ]


def _within(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)
