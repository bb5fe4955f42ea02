"""Type aliases, and the keys of the dicts that the package returns."""

import os
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

StrPath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Access: TypeAlias = Literal["read", "write", "exec", "connect", "device"]
Arm: TypeAlias = Literal["bwrap", "native", "landlock"]
KillCause: TypeAlias = Literal["timeout", "memory", "cpu_time", "file_size", "seccomp"]


class HasFileno(Protocol):
    def fileno(self) -> int: ...


Stream: TypeAlias = int | HasFileno | None


class Notice(TypedDict):
    """A warning. `text` is `message` followed by the hints."""

    message: str
    hints: list[str]
    text: str
    is_finding: bool


class Explanation(TypedDict):
    """The accesses that a command was denied, and the policy keys that would allow them."""

    text: str
    remedies: list[dict[str, Any]]
    rules: list[dict[str, Any]]
    denied_connections: list[dict[str, Any]]


class ExitStatus(TypedDict):
    code: int | None
    signal: int | None
    timed_out: bool
    kill_cause: KillCause | None
    journal_error: str | None
    explanation: Explanation | None


class RunStatus(TypedDict):
    """The outcome of a wrapped command. `error` has `kind`, `message` and `hints`."""

    outcome: Literal["exited", "signaled", "timed_out", "refused", "failed"]
    code: int | None
    signal: int | None
    kill_cause: KillCause | None
    error: dict[str, Any] | None
    warnings: list[str]
    checkpoint: str | None


class AccessVerdict(TypedDict):
    """The verdict that a command would get on one access."""

    allowed: bool
    path: str
    rule: str
    remedies: list[str]
    warning: Notice | None


class Report(TypedDict):
    """The main keys of `pinfold check --json`. `text` is that command's plain output."""

    policy: str
    anchors: dict[str, str]
    arm: Arm
    guarantees: list[str]
    net: str
    network_rules: list[Any]
    grants: list[dict[str, Any]]
    denies: list[Any]
    warnings: list[Notice]
    text: str


class Diagnosis(TypedDict):
    """The main keys of `pinfold doctor --json`. `text` is that command's plain output."""

    landlock_abi: int
    auto: Arm | None
    arms: list[dict[str, Any]]
    text: str


class FileState(TypedDict):
    """A file before or after a change, as in `pinfold diff --json`."""

    type: str
    mode: str
    uid: int
    gid: int
    size: int | None
    mtime: int
    mtime_nsec: int
    target: str | None
    xattrs: list[dict[str, str]]


class Conflict(TypedDict):
    """A path that a rollback cannot restore without losing a later change."""

    path: str
    reason: Literal["changed", "overlap", "unavailable"]
    message: str


class RollbackReport(TypedDict):
    """The result of a rollback. `saved_checkpoint` is the id of the checkpoint that undoes it."""

    path_count: int
    saved_checkpoint: str | None
    output_discarded: bool
    conflicts: list[Conflict]
    attribute_errors: list[str]


class SaveFailure(TypedDict):
    """The changes that were refused because they could not be saved, and the first one's cause."""

    count: int
    path: str
    message: str
