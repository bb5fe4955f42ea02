"""`subprocess.Popen` for a jail."""

import contextlib
import io
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, Any, AnyStr, Generic, Self, TypeVar

from . import _native
from ._command import Args, Codec, StatusProperties, create_command, get_returncode

_Result = TypeVar("_Result")
# As in `subprocess`, the seconds for a command that also received Ctrl-C to exit by itself.
_INTERRUPT_GRACE_PERIOD = 0.25


class ProcessHandle(StatusProperties):
    """The part of a running command that is the same with and without asyncio."""

    _child: _native.Child

    @property
    def pid(self) -> int:
        """The process that owns the jail. It is not the command: use `send_signal` for that."""
        return self._child.pid

    @property
    def returncode(self) -> int | None:
        """The exit code, or the negated signal number. It is `None` until the end is observed."""
        return None if self._status is None else get_returncode(self._status)

    def send_signal(self, sig: int) -> None:
        """Sends a signal to the command, if it is still running."""
        self._child.send_signal(sig)

    def terminate(self) -> None:
        """Sends `SIGTERM` to the command."""
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kills every process in the jail, without waiting."""
        self._child.kill()


# This is not a subclass of `subprocess.Popen`: if a release of Python renamed the private method
# that starts the process, the command would run unconfined.
class Popen(ProcessHandle, Generic[AnyStr]):
    """A running command, like `subprocess.Popen`. `Sandbox.Popen` creates it.

    An exception that leaves its `with` block kills the jail.
    """

    args: Args
    stdin: IO[AnyStr] | None
    stdout: IO[AnyStr] | None
    stderr: IO[AnyStr] | None

    def __init__(self, sandbox: _native.Sandbox, args: Args, options: dict[str, Any]) -> None:
        buffer_size, codec = options.pop("bufsize", -1), Codec.pop_from(options)
        if not isinstance(buffer_size, int):
            raise TypeError(f"bufsize must be an integer, not {type(buffer_size).__name__}")
        self.args = args
        self.stdin = self.stdout = self.stderr = None
        self._transfers: list[Future[Any] | None] | None = None
        self._child = create_command(sandbox, args, options).spawn()
        try:
            self.stdin, self.stdout, self.stderr = (
                None if fd is None else _open_pipe(fd, mode, buffer_size, codec)
                for fd, mode in zip(self._child.take_pipes(), ("wb", "rb", "rb"), strict=True)
            )
            self._child.emit_warnings()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def poll(self) -> int | None:
        """Returns the return code if the command has ended, without waiting for it."""
        return self._wait(0)

    def wait(self, timeout: float | None = None) -> int:
        """Waits until every process in the jail has exited, and returns the return code.

        After `timeout` seconds it raises `TimeoutExpired`, and the command keeps running.
        """
        if (returncode := self._wait(timeout)) is None:
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return returncode

    def communicate(
        self, input: AnyStr | None = None, timeout: float | None = None
    ) -> tuple[AnyStr, AnyStr]:
        """Writes `input`, reads stdout and stderr to their end, and waits.

        After `timeout` seconds it raises `TimeoutExpired`. Calling it again loses no output.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._transfers is None:
            self._transfers = self._start_transfers(input)
        elif input:
            raise ValueError("cannot send input after communicate has been called")
        self.wait(timeout)
        results: list[Any] = []
        for transfer in self._transfers:
            try:
                results.append(
                    transfer and transfer.result(deadline and deadline - time.monotonic())
                )
            except TimeoutError:
                raise subprocess.TimeoutExpired(self.args, timeout or 0) from None
        return results[1], results[2]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, exception: object, traceback: object) -> None:
        try:
            if isinstance(exception, KeyboardInterrupt):
                self._child.wait(_INTERRUPT_GRACE_PERIOD)
        finally:
            if exception is not None:
                self.kill()
        if self._transfers is None:
            for stream in filter(None, (self.stdout, self.stderr, self.stdin)):
                with contextlib.suppress(BrokenPipeError):
                    stream.close()
        try:
            self._status = self._child.wait(None)
        except BaseException:
            self.kill()
            raise
        self._child.emit_warnings()

    def __repr__(self) -> str:
        return f"<pinfold.Popen: returncode: {self.returncode} args: {self.args!r}>"

    def _wait(self, timeout: float | None) -> int | None:
        if status := self._child.wait(timeout):
            self._status = status
        self._child.emit_warnings()
        return self.returncode

    def _start_transfers(self, data: AnyStr | None) -> list[Future[Any] | None]:
        """Gives each stream a thread, which also handles what the stream has already buffered."""
        stdin, stdout, stderr = (
            None if stream is None or stream.closed else stream
            for stream in (self.stdin, self.stdout, self.stderr)
        )
        if data and stdin is None:
            raise ValueError("input needs an open stdin=PIPE")
        if data and isinstance(data, str) != isinstance(stdin, io.TextIOBase):
            raise TypeError("input must be str in text mode, and bytes otherwise")
        return [
            _run_in_thread(_write_and_close, stdin, data) if stdin else None,
            _run_in_thread(_read_and_close, stdout) if stdout else None,
            _run_in_thread(_read_and_close, stderr) if stderr else None,
        ]


def _open_pipe(fd: int, mode: str, buffer_size: int, codec: Codec | None) -> IO[Any]:
    is_line_buffered = buffer_size == 1
    stream = open(fd, mode, -1 if is_line_buffered else buffer_size)  # noqa: SIM115
    if codec is None:
        return stream
    return io.TextIOWrapper(stream, *codec, line_buffering=is_line_buffered, write_through=True)


def _run_in_thread(function: Callable[..., _Result], *args: object) -> Future[_Result]:
    future: Future[_Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="pinfold-pipe", daemon=True).start()
    return future


def _write_and_close(stream: IO[AnyStr], data: AnyStr | None) -> None:
    with contextlib.suppress(BrokenPipeError), stream:
        if data:
            stream.write(data)


def _read_and_close(stream: IO[AnyStr]) -> AnyStr:
    with stream:
        return stream.read()
