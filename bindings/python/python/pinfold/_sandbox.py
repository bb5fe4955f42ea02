"""The sandbox, which runs commands under a policy."""

import os
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypedDict, Unpack, final, overload

from . import _native, _popen
from ._asyncio import DEFAULT_BUFFER_LIMIT, AsyncProcess, run_request, spawn_process
from ._checkpoint import CheckpointStore, Recording
from ._command import (
    Args,
    CommandOptions,
    CompletedProcess,
    RunOptions,
    RunRequest,
    SpawnOptions,
    WrappedCommand,
    create_command,
)
from ._guard import Guard
from ._policy import Policy, get_native_policy
from ._types import Access, AccessVerdict, Arm, Diagnosis, Report, StrPath

EXECUTABLE_DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin")


class SandboxOptions(TypedDict, total=False):
    """The options of a sandbox."""

    journal: StrPath | None
    """The file that records every dispatch and guarded access."""
    journal_sync: bool
    """Whether the journal is synced to the disk before each command starts, as by default."""
    arm: Arm | Literal["auto"] | None
    allow_missing: Iterable[str]
    """The guarantees to waive."""
    emulation: bool
    bwrap: StrPath | None
    spares: int
    """The number of idle stages to keep, which shortens each dispatch."""


@final
class Sandbox:
    """Runs commands under a policy, each in a new jail.

    Any number of threads can use one sandbox, and so can a forked child. A granted path that has
    become a symlink makes the next command raise `RefusedError`.
    """

    __slots__ = ("_native",)

    def __init__(self, policy: Policy, **options: Unpack[SandboxOptions]) -> None:
        _reserve_standard_fds()
        self._native = _native.Sandbox(get_native_policy(policy), options, EXECUTABLE_DIRECTORY)

    def with_policy(self, policy: Policy) -> "Sandbox":
        """Returns a sandbox with another policy, which shares this one's journal and spares."""
        return _wrap_sandbox(self._native.with_policy(get_native_policy(policy)))

    def with_checkpoint(self, recording: Recording) -> "Sandbox":
        """Returns a sandbox whose commands and guards save what they change in `recording`."""
        return _wrap_sandbox(self._native.with_checkpoint(recording._native))

    @overload
    def run(
        self,
        args: Args,
        *,
        input: bytes | None = None,
        text: Literal[False] | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[bytes]: ...
    @overload
    def run(
        self,
        args: Args,
        *,
        input: str | None = None,
        text: Literal[True],
        encoding: str | None = None,
        errors: str | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[str]: ...
    @overload
    def run(
        self,
        args: Args,
        *,
        input: str | None = None,
        encoding: str,
        errors: str | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[str]: ...
    @overload
    def run(
        self,
        args: Args,
        *,
        input: str | bytes | None = None,
        text: bool | None = None,
        universal_newlines: bool | None = None,
        encoding: str | None = None,
        errors: str | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[Any]: ...
    def run(self, args: Args, **options: Any) -> CompletedProcess[Any]:
        """Runs a command and waits for it, like `subprocess.run`.

        When it returns or raises, for a timeout or `KeyboardInterrupt` too, every process that the
        command started has exited.
        """
        request = RunRequest(self._native, args, options)
        return request.complete(*request.command.run(request.input))

    @overload
    async def run_async(
        self,
        args: Args,
        *,
        input: bytes | None = None,
        text: Literal[False] | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[bytes]: ...
    @overload
    async def run_async(
        self,
        args: Args,
        *,
        input: str | None = None,
        text: Literal[True],
        encoding: str | None = None,
        errors: str | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[str]: ...
    @overload
    async def run_async(
        self,
        args: Args,
        *,
        input: str | None = None,
        encoding: str,
        errors: str | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[str]: ...
    @overload
    async def run_async(
        self,
        args: Args,
        *,
        input: str | bytes | None = None,
        text: bool | None = None,
        universal_newlines: bool | None = None,
        encoding: str | None = None,
        errors: str | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[Any]: ...
    async def run_async(self, args: Args, **options: Any) -> CompletedProcess[Any]:
        """Like `run`, for asyncio. Cancelling it kills the jail."""
        return await run_request(RunRequest(self._native, args, options))

    @overload
    def Popen(
        self,
        args: Args,
        *,
        bufsize: int = -1,
        text: Literal[False] | None = None,
        **options: Unpack[SpawnOptions],
    ) -> _popen.Popen[bytes]: ...
    @overload
    def Popen(
        self,
        args: Args,
        *,
        bufsize: int = -1,
        text: Literal[True],
        encoding: str | None = None,
        errors: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> _popen.Popen[str]: ...
    @overload
    def Popen(
        self,
        args: Args,
        *,
        bufsize: int = -1,
        encoding: str,
        errors: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> _popen.Popen[str]: ...
    @overload
    def Popen(
        self,
        args: Args,
        *,
        bufsize: int = -1,
        text: bool | None = None,
        universal_newlines: bool | None = None,
        encoding: str | None = None,
        errors: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> _popen.Popen[Any]: ...
    def Popen(self, args: Args, **options: Any) -> _popen.Popen[Any]:
        """Starts a command, like `subprocess.Popen`."""
        return _popen.Popen(self._native, args, options)

    async def create_subprocess_exec(
        self,
        program: StrPath,
        *args: StrPath,
        limit: int = DEFAULT_BUFFER_LIMIT,
        **options: Unpack[SpawnOptions],
    ) -> AsyncProcess:
        """Starts a command, like `asyncio.create_subprocess_exec`."""
        command = create_command(self._native, [program, *args], dict(options))
        return await spawn_process(command, limit)

    async def create_subprocess_shell(
        self,
        cmd: str | bytes,
        *,
        limit: int = DEFAULT_BUFFER_LIMIT,
        **options: Unpack[SpawnOptions],
    ) -> AsyncProcess:
        """Starts a shell command, like `asyncio.create_subprocess_shell`."""
        command = create_command(self._native, cmd, {**options, "shell": True})
        return await spawn_process(command, limit)

    def wrap(
        self,
        args: Args,
        *,
        status_fd: int | None = None,
        status_file: StrPath | None = None,
        pass_fds: Iterable[int] = (),
        checkpoint: CheckpointStore | None = None,
        **options: Unpack[CommandOptions],
    ) -> WrappedCommand:
        """Returns a command line that runs `args` in a jail. The grants are checked when it runs.

        It writes its outcome to `status_fd` or `status_file`, which distinguishes a refusal from a
        command that exits with 125. Unless `cwd` is given, the command starts in the directory in
        which the command line is run. `pass_fds` are descriptors that the caller will pass to it.
        With `checkpoint`, each run is recorded in that store.
        """
        command = create_command(self._native, args, dict(options), is_wrapped=True)
        argv, variables = command.wrap(
            status_fd,
            status_file,
            options.get("cwd") is None,
            tuple(pass_fds),
            None if checkpoint is None else checkpoint._native,
        )
        return WrappedCommand(argv, dict(variables))

    def guard(self) -> Guard:
        """Creates a guard for the caller's own file access, with the same policy and journal."""
        return Guard(self._native.guard())

    def check(self) -> Report:
        """Plans a jail without running anything, like `pinfold check`."""
        return self._native.check()

    def check_access(self, access: Access, path: StrPath) -> AccessVerdict:
        """Returns a command's verdict on `access` to `path`, like `pinfold why`."""
        return self._native.check_access(access, path)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sandbox belongs to one host; pickle its Policy instead")


def doctor(*, bwrap: StrPath | None = None) -> Diagnosis:
    """Reports the guarantees that each arm provides on this host, like `pinfold doctor`."""
    return Sandbox(Policy(cwd="/"), bwrap=bwrap)._native.doctor()


def _wrap_sandbox(native: _native.Sandbox) -> Sandbox:
    sandbox = object.__new__(Sandbox)
    sandbox._native = native
    return sandbox


def _reserve_standard_fds() -> None:
    """Opens `/dev/null` on each closed standard stream, as Rust programs do at start-up.

    Otherwise the journal or a jail's socket could get that number, and receive what is printed.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
