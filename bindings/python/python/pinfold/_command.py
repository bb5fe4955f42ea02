"""The arguments and results that `run`, `Popen`, asyncio and `wrap` share."""

import io
import locale
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar

from . import _native
from ._types import ExitStatus, Explanation, KillCause, RunStatus, Stream, StrPath

Args: TypeAlias = StrPath | Sequence[StrPath]
_Output = TypeVar("_Output")


class CommandOptions(TypedDict, total=False):
    """The options of every command. Those that `subprocess` has mean the same here."""

    executable: StrPath | None
    shell: bool
    cwd: StrPath | None
    env: Mapping[str, str] | Mapping[bytes, bytes] | None
    """The whole environment, instead of the variables that the policy passes."""
    extra_env: Mapping[str, str | None] | None
    """Variables to add to the environment. `None` removes one."""
    timeout: float | None
    """Seconds after which the jail is killed, even if nothing waits for it."""
    max_memory: int | None
    max_address_space: int | None
    max_cpu: float | None
    max_processes: int | None
    max_file_size: int | None


class SpawnOptions(CommandOptions, total=False):
    """The options of a command that pinfold starts itself."""

    stdin: Stream
    stdout: Stream
    stderr: Stream
    pass_fds: Sequence[int]
    explain: bool
    """Whether to report the denied accesses as `explanation`. It slows the command."""


class RunOptions(SpawnOptions, total=False):
    capture_output: bool
    check: bool


os.register_at_fork(after_in_child=_native.release_inherited_pipes)

_KEYWORDS = SpawnOptions.__optional_keys__
_STREAM_NAMES = ("stdin", "stdout", "stderr")


def create_command(
    sandbox: _native.Sandbox, args: Args, options: dict[str, Any], *, is_wrapped: bool = False
) -> _native.Command:
    """Consumes `options`, which has the keys of `SpawnOptions`."""
    keywords = CommandOptions.__optional_keys__ if is_wrapped else _KEYWORDS
    if not keywords.issuperset(options):
        raise TypeError(f"unexpected keyword argument {min(options.keys() - keywords)!r}")
    argv = [args] if isinstance(args, (str, bytes, os.PathLike)) else list(args)
    executable = options.pop("executable", None)
    if options.pop("shell", False):
        argv = [executable or "/bin/sh", "-c", *argv]
    env, extra_env = options.pop("env", None), options.pop("extra_env", None)
    if env is not None or extra_env:
        options["clear_env"] = env is not None
        options["env"] = [*(env or {}).items(), *(extra_env or {}).items()]
    streams = []
    for name in _STREAM_NAMES:
        stream = options.pop(name, None)
        streams.append(stream if stream is None or isinstance(stream, int) else stream.fileno())
    pass_fds = tuple(options.pop("pass_fds", ()))
    return _native.Command(
        sandbox, argv, executable, options, None if is_wrapped else streams, pass_fds
    )


class Codec(NamedTuple):
    """The encoding of a command's streams in text mode."""

    encoding: str
    errors: str

    @staticmethod
    def pop_from(options: dict[str, Any]) -> "Codec | None":
        """Removes the text options from `options`. Returns `None` for binary mode."""
        encoding, errors = options.pop("encoding", None), options.pop("errors", None)
        is_text = [options.pop("text", None), options.pop("universal_newlines", None)]
        if not (encoding or errors or any(is_text)):
            return None
        codec = Codec(encoding or locale.getpreferredencoding(False), errors or "strict")
        # An unknown encoding must fail before the command runs.
        io.TextIOWrapper(io.BytesIO(), *codec)
        return codec

    def decode(self, data: bytes) -> str:
        """Also translates newlines, as a file in text mode does."""
        text = data.decode(*self)
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def to_bytes(data: Any) -> bytes:
    """Accepts a bytes-like object, but not the integer that `bytes` accepts."""
    return data if isinstance(data, bytes) else memoryview(data).tobytes()


def get_returncode(status: ExitStatus) -> int:
    code = status["code"]
    return -(status["signal"] or 0) if code is None else code


class StatusProperties:
    """What pinfold knows about a command's end, beyond its return code."""

    _status: ExitStatus | None = None

    @property
    def kill_cause(self) -> KillCause | None:
        """The limit or filter that killed the command."""
        return self._status and self._status["kill_cause"]

    @property
    def explanation(self) -> Explanation | None:
        """The denied accesses, once a command with `explain=True` has ended."""
        return self._status and self._status["explanation"]

    @property
    def journal_error(self) -> str | None:
        """The error that kept events out of the journal after the command started."""
        return self._status and self._status["journal_error"]


class CompletedProcess(subprocess.CompletedProcess[_Output], StatusProperties, Generic[_Output]):
    """The result of `Sandbox.run`."""


class RunRequest:
    """The arguments of one `run` or `run_async`, and the translation of its result."""

    __slots__ = ("_args", "_check", "_codec", "_timeout", "command", "input")

    def __init__(self, sandbox: _native.Sandbox, args: Args, options: dict[str, Any]) -> None:
        self._args, self._timeout = args, options.get("timeout")
        self._check, self._codec = options.pop("check", False), Codec.pop_from(options)
        # There is no file object to buffer.
        options.pop("bufsize", None)
        self.input = b""
        if (data := options.pop("input", None)) is not None:
            if options.get("stdin") is not None:
                raise ValueError("stdin and input cannot both be given")
            options["stdin"] = subprocess.PIPE
            self.input = str.encode(data, *self._codec) if self._codec else to_bytes(data)
        if options.pop("capture_output", False):
            if options.get("stdout") is not None or options.get("stderr") is not None:
                raise ValueError("stdout and stderr cannot be given with capture_output")
            options["stdout"] = options["stderr"] = subprocess.PIPE
        self.command = create_command(sandbox, args, options)

    def complete(self, status: ExitStatus, stdout: Any, stderr: Any) -> CompletedProcess[Any]:
        if status["timed_out"]:
            # As in `subprocess`, the output stays undecoded: it may end within a character.
            raise subprocess.TimeoutExpired(self._args, self._timeout or 0, stdout, stderr)
        if codec := self._codec:
            stdout, stderr = (
                None if data is None else codec.decode(data) for data in (stdout, stderr)
            )
        result = CompletedProcess(self._args, get_returncode(status), stdout, stderr)
        result._status = status
        if self._check:
            result.check_returncode()
        return result


@dataclass(frozen=True)
class WrappedCommand:
    """A command line that runs a command in a jail, for code that starts processes itself."""

    argv: list[str]
    env: dict[str, str] = field(repr=False)
    """Variables that must be added to the environment of `argv`, which never contains a value."""

    @staticmethod
    def parse_status(data: bytes) -> RunStatus:
        """Parses what the command line wrote to its `status_fd` or `status_file`."""
        return _native.parse_run_status(data)
