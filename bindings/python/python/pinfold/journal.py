"""Reading and verifying a journal file."""

from collections.abc import Iterator
from typing import Any, TypedDict

from . import _native
from ._types import StrPath

__all__ = ["Verified", "read", "verify"]


class Verified(TypedDict):
    """An intact journal. Store `head`, the hash of its last line, to detect a later truncation."""

    events: int
    head: str
    torn_tail: bool


def read(path: StrPath) -> Iterator[dict[str, Any]]:
    """Iterates over the journal's records, without verifying them."""
    return iter(_native.JournalReader(path).read_record, None)


def verify(path: StrPath, head: str | None = None) -> Verified:
    """Raises `JournalError` if the hash chain is broken, or no line has the hash `head`."""
    return _native.verify_journal(path, head)
