"""`asyncio.subprocess` for a jail. A running jail occupies no thread."""

import asyncio
import contextlib
import functools
import io
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self

from . import _native
from ._command import CompletedProcess, RunRequest, get_returncode
from ._popen import ProcessHandle
from ._types import ExitStatus

DEFAULT_BUFFER_LIMIT = 1 << 16
# The event loop holds only weak references to tasks.
_exit_tasks: set[asyncio.Task[ExitStatus]] = set()


@functools.cache
def _get_executor(purpose: Literal["spawn", "wait"]) -> ThreadPoolExecutor:
    """The loop's default executor may be full, and a queue of spawns must not delay an exit."""
    return ThreadPoolExecutor(32, f"pinfold-{purpose}")


os.register_at_fork(after_in_child=_get_executor.cache_clear)


class AsyncProcess(ProcessHandle):
    """A running command, like `asyncio.subprocess.Process`.

    Cancelling `communicate`, an exception that leaves its `async with` block, and the end of
    `asyncio.run` each kill the jail.
    """

    stdin: asyncio.StreamWriter | None = None
    stdout: asyncio.StreamReader | None = None
    stderr: asyncio.StreamReader | None = None

    def __init__(self, child: _native.Child) -> None:
        self._child = child
        self._pipes = [
            None if fd is None else io.FileIO(fd, mode)
            for fd, mode in zip(child.take_pipes(), "wrr", strict=True)
        ]
        self._read_transports: list[asyncio.BaseTransport] = []
        self._exit_task = asyncio.create_task(self._watch_exit())
        _exit_tasks.add(self._exit_task)
        self._exit_task.add_done_callback(_exit_tasks.discard)

    async def wait(self) -> int:
        """Waits until every process in the jail has exited, and returns the return code.

        If it is cancelled, the command keeps running.
        """
        status = await asyncio.shield(self._exit_task)
        self._child.emit_warnings()
        return get_returncode(status)

    async def communicate(self, input: bytes | None = None) -> tuple[bytes, bytes]:
        """Writes `input`, closes stdin, reads stdout and stderr to their end, and waits."""
        try:
            if input and self.stdin is None:
                raise ValueError("input needs stdin=PIPE")
            _, stdout, stderr = await asyncio.gather(
                self._write_input(input), _read_all(self.stdout), _read_all(self.stderr)
            )
            await self.wait()
        except BaseException:
            await self._kill_and_reap()
            raise
        return stdout, stderr

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, exception_type: object, exception: object, traceback: object) -> None:
        try:
            if exception is None:
                if self.stdin is not None:
                    self.stdin.close()
                self._close_outputs()
                await self.wait()
        finally:
            await self._kill_and_reap()

    def __repr__(self) -> str:
        return f"<pinfold.AsyncProcess: pid: {self.pid} returncode: {self.returncode}>"

    async def _watch_exit(self) -> ExitStatus:
        loop = asyncio.get_running_loop()
        try:
            while self._status is None:
                if (event_fd := self._child.get_event_fd()) is not None:
                    is_readable = asyncio.Event()
                    loop.add_reader(event_fd, is_readable.set)
                    try:
                        await is_readable.wait()
                    finally:
                        loop.remove_reader(event_fd)
                # Processing an event can write to the journal, or tear down the jail.
                self._status = await loop.run_in_executor(
                    _get_executor("wait"), self._child.wait, 0
                )
            return self._status
        finally:
            self.kill()
            self._abort_input()

    async def _connect_pipes(self, buffer_limit: int) -> None:
        loop = asyncio.get_running_loop()
        pipes, self._pipes = self._pipes, []

        async def connect_reader(pipe: io.FileIO | None) -> asyncio.StreamReader | None:
            if pipe is None:
                return None
            reader = asyncio.StreamReader(buffer_limit)
            protocol = asyncio.StreamReaderProtocol(reader)
            transport, _ = await loop.connect_read_pipe(lambda: protocol, pipe)
            self._read_transports.append(transport)
            return reader

        self.stdout, self.stderr = await connect_reader(pipes[1]), await connect_reader(pipes[2])
        if pipes[0] is not None:
            protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
            transport, _ = await loop.connect_write_pipe(lambda: protocol, pipes[0])
            self.stdin = asyncio.StreamWriter(transport, protocol, None, loop)

    async def _write_input(self, data: bytes | None) -> None:
        if self.stdin is not None:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                if data:
                    self.stdin.write(data)
                    await self.stdin.drain()
            self.stdin.close()

    def _abort_input(self) -> None:
        if self.stdin is not None and not self.stdin.is_closing():
            self.stdin.transport.abort()

    def _close_outputs(self) -> None:
        for transport in self._read_transports:
            transport.close()
        for unconnected_pipe in filter(None, self._pipes):
            unconnected_pipe.close()

    async def _kill_and_reap(self) -> None:
        self.kill()
        self._abort_input()
        self._close_outputs()
        await _finish_despite_cancellation(self._exit_task)


async def _read_all(reader: asyncio.StreamReader | None) -> Any:
    return reader and await reader.read()


async def _finish_despite_cancellation(future: asyncio.Future[Any]) -> None:
    """Waits until `future` is done, and only then propagates a cancellation of this task."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation


async def spawn_process(command: _native.Command, buffer_limit: int) -> AsyncProcess:
    """Starts `command`. If it is cancelled, a command that has started is killed and reaped."""
    if buffer_limit <= 0:
        raise ValueError(f"limit must be positive, not {buffer_limit}")
    dispatch = _get_executor("spawn").submit(command.spawn)
    spawning = asyncio.wrap_future(dispatch)
    process = None
    try:
        await asyncio.wait([spawning])
        process = AsyncProcess(spawning.result())
        connecting = asyncio.create_task(process._connect_pipes(buffer_limit))
        await _finish_despite_cancellation(connecting)
        connecting.result()
        process._child.emit_warnings()
    except BaseException:
        if dispatch.cancel():
            command.discard()
            raise
        # A dispatch that has begun cannot be interrupted.
        with contextlib.suppress(asyncio.CancelledError):
            await _finish_despite_cancellation(spawning)
        if spawning.exception() is None:
            await (process or AsyncProcess(spawning.result()))._kill_and_reap()
        raise
    return process


async def run_request(request: RunRequest) -> CompletedProcess[Any]:
    process = await spawn_process(request.command, DEFAULT_BUFFER_LIMIT)
    stdout, stderr = await process.communicate(request.input)
    return request.complete(process._exit_task.result(), stdout, stderr)
