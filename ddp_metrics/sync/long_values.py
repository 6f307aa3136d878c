"""Values of any size in a key-value store."""

from typing import Any, Final

# A TCPStore drops the connection of a client that sends over 8 MB at once. It hands out any amount.
PAGE_BYTES: Final = 4 << 20
# What `read` gives for a key that is not there. No value of ours equals it.
MISSING: Final = b"\0"


def write_long(store: Any, key: str, content: bytes) -> None:
    """Nobody may read the key until it is known by other means that this has returned."""
    # The first page is the longest, because a FileStore ignores an append of exactly what the key holds.
    store.set(key, content[: PAGE_BYTES + 1])
    for start in range(PAGE_BYTES + 1, len(content), PAGE_BYTES):
        store.append(key, content[start : start + PAGE_BYTES])


def read(store: Any, key: str) -> bytes:
    """The value of a key, or `MISSING`. It never waits."""
    # A comparison that cannot match reads in one round trip, where `get` takes two.
    value: bytes = store.compare_set(key, MISSING, "")
    return value
