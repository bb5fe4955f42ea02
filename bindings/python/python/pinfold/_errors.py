"""The package's exceptions and warnings."""

import errno
import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ._types import Access, Conflict, Notice


class Error(Exception):
    """The base of every exception that pinfold defines. `str` gives the message and the hints."""

    kind: str = ""
    """A stable name for the exception's class, such as `refused`."""
    message: str = ""
    hints: Sequence[str] = ()
    """Ways to resolve the error, with each setting in Python syntax."""
    path: str | None = None
    """The path that the error concerns."""

    _details: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        return super().__str__() if self._details is None else str(self._details["text"])

    def __reduce__(self) -> str | tuple[Any, ...]:
        # The classes for each errno have no importable name.
        if self._details is None:
            return super().__reduce__()
        return create_error, (self._details,), vars(self)


class PolicyError(Error, ValueError):
    """The policy or an option is invalid, or exceeds a limit."""

    line: int | None = None


class RefusedError(Error):
    """A grant is not valid for the current filesystem state, as when it has become a symlink."""

    access: Access | None = None
    resolved: str | None = None
    """The path to which the grant now resolves."""


class HostError(Error):
    """This host cannot enforce the policy."""


class DeniedError(Error, PermissionError):
    """The guard denied an access."""

    access: Access | None = None
    rule: str | None = None


class ProgramNotFoundError(Error, FileNotFoundError):
    """The command's program does not exist."""


class CannotRunError(Error, PermissionError):
    """The command's program is not granted, or is not executable."""


class OperationError(Error, OSError):
    """A system call failed. It is also an instance of the built-in exception for its errno."""

    operation: str | None = None


class JournalError(Error):
    """A journal file is malformed, or its hash chain is broken."""

    line: int | None = None


class ConflictError(Error):
    """A rollback changed nothing, because it would have lost later changes."""

    conflicts: Sequence[Conflict] = ()


class InternalError(Error):
    """pinfold's Rust code panicked."""


class SandboxWarning(UserWarning):
    """A policy or a run is probably not what was intended."""


_CLASS_BY_KIND: dict[str, type[Error]] = {
    "policy": PolicyError,
    "refused": RefusedError,
    "host": HostError,
    "denied": DeniedError,
    "not_found": ProgramNotFoundError,
    "cannot_run": CannotRunError,
    "journal": JournalError,
    "conflict": ConflictError,
    "internal": InternalError,
}
_DEFAULT_ERRNO_BY_KIND = {
    "denied": errno.EACCES,
    "not_found": errno.ENOENT,
    "cannot_run": errno.EACCES,
}


@functools.cache
def _get_operation_error_class(builtin_class: type) -> type[Error]:
    if builtin_class is OSError:
        return OperationError
    return type(builtin_class.__name__, (OperationError, builtin_class), {"__module__": "pinfold"})


def create_error(details: Mapping[str, Any]) -> Error:
    """Creates the exception for an error that the native module has described."""
    kind = details["kind"]
    error_number = details.get("errno") or _DEFAULT_ERRNO_BY_KIND.get(kind)
    builtin_class: type = type(OSError(error_number, ""))
    error_class = _CLASS_BY_KIND.get(kind) or _get_operation_error_class(builtin_class)
    error = error_class(details["message"])
    vars(error).update({key: details[key] for key in details if hasattr(error_class, key)})
    error._details = details
    if isinstance(error, OSError):
        error.errno, error.strerror, error.filename = error_number, error.message, error.path
    return error


def emit_warning(notice: Notice) -> None:
    """Warns at the innermost frame that is outside this package."""
    frame, stack_level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(notice["text"], SandboxWarning, stacklevel=stack_level)
