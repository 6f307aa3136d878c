"""Wraps another library's methods, in a way that lets other tools do the same before us and after."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

Wrapper = Callable[..., Any]
"""It is called with the method that was found, and then with that method's arguments."""


@contextmanager
def wrapping_all(kind: type, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Inside the block, this method of every instance goes through `wrapper`."""
    found, own, is_on = getattr(kind, name), vars(kind).get(name), True

    @wraps(found)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(found, *args, **kwargs) if is_on else found(*args, **kwargs)

    setattr(kind, name, method)
    try:
        yield
    finally:
        is_on = False
        if vars(kind)[name] is method:
            delattr(kind, name) if own is None else setattr(kind, name, own)


def wrap(owner: Any, name: str, wrapper: Wrapper) -> Callable[[], None]:
    """Make one object's method go through `wrapper`, and return a function that undoes that. Both can be pickled."""
    own = vars(owner).get(name)
    vars(owner)[name] = method = partial(wrapper, own or partial(_of_its_class, owner, name))
    return partial(_unwrap, owner, name, method, own)


def preceded_by(hook: Callable[[], None], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    hook()
    return method(*args, **kwargs)


@contextmanager
def replaced(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    """Inside the block, one object has `stand_in` in the place of this method."""
    own = vars(owner).get(name)
    vars(owner)[name] = stand_in
    try:
        yield
    finally:
        _unwrap(owner, name, stand_in, own)


def _of_its_class(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    # It is looked up at each call, since the class may be patched later.
    return getattr(type(owner), name)(owner, *args, **kwargs)


def _unwrap(owner: Any, name: str, ours: Any, own: Any) -> None:
    if vars(owner).get(name) is ours:
        del vars(owner)[name]
        vars(owner).update({} if own is None else {name: own})
