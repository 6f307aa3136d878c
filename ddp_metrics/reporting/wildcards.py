"""Choosing names by wildcards."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ddp_metrics.inputs import describe


def checked_wildcards(given: object, name: str) -> list[str]:
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`{name}` must be a list of wildcards such as 'val/*', got {describe(given)}.")
    return list(patterns)


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Each name once, in the order of the patterns. A name such as "top[5]" also matches itself."""
    names = list(names)
    found = (name for pattern in patterns for name in names if name == pattern or fnmatchcase(name, pattern))
    return list(dict.fromkeys(found))
