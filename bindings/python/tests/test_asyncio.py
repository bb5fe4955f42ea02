"""The asyncio interface."""

import asyncio
import fcntl
import gc
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pinfold
from pinfold import DEVNULL, PIPE, Policy, Sandbox
from support import ArmName, Sleeper, list_children, list_descriptors, wait_until


def test_run_async_returns_and_raises_as_run_does(sandbox: Sandbox) -> None:
    async def main() -> None:
        text = "line\n" * 100_000
        result = await sandbox.run_async("cat", input=text, capture_output=True, text=True)
        assert (result.returncode, result.stdout, result.stderr) == (0, text, "")
        assert (await sandbox.run_async("true", input=text.encode())).stdout is None
        with pytest.raises(subprocess.CalledProcessError):
            await sandbox.run_async("false", check=True)
        with pytest.raises(subprocess.TimeoutExpired):
            await sandbox.run_async(["sleep", "240"], timeout=0.05)
        with pytest.raises(pinfold.ProgramNotFoundError):
            await sandbox.run_async("absent")

    asyncio.run(main())


def test_more_jails_run_at_once_than_the_executor_has_threads(sandbox: Sandbox) -> None:
    async def main() -> None:
        processes = [
            await sandbox.create_subprocess_exec("cat", stdin=PIPE, stdout=PIPE) for _ in range(40)
        ]
        for process in processes:
            assert process.stdin is not None
            assert process.stdout is not None
            process.stdin.write(b"a\n")
            assert await process.stdout.readline() == b"a\n"
        results = await asyncio.gather(*(process.communicate(b"b") for process in processes))
        assert {stdout for stdout, _ in results} == {b"b"}

    asyncio.run(main())


def test_cancellation_ends_the_jail(arm: ArmName) -> None:
    async def main() -> None:
        sleeper = Sleeper()
        task = asyncio.create_task(
            Sandbox(Policy(read=["."]), arm=arm).run_async(sleeper.argv, stdout=PIPE)
        )
        await asyncio.to_thread(wait_until, sleeper.is_running)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not sleeper.is_running()

    asyncio.run(main())


def test_cancellation_at_any_step_leaves_nothing(sandbox: Sandbox) -> None:
    async def main() -> None:
        await sandbox.run_async("true")
        gc.collect()
        descriptors, children = list_descriptors(), list_children()
        for step_count in range(30):
            task = asyncio.create_task(
                sandbox.run_async(["sleep", "240"], input=b"x" * (1 << 20), capture_output=True)
            )
            for _ in range(step_count):
                await asyncio.sleep(0.001)
            while task.cancel():  # noqa: ASYNC110
                await asyncio.sleep(0)
            assert task.cancelled()
            assert list_children() <= children
        await asyncio.sleep(0)
        assert list_descriptors() == descriptors

    asyncio.run(main())


def test_a_blocked_dispatch_does_not_block_the_event_loop(root: Path) -> None:
    sandbox = Sandbox(Policy(read=["."]), journal=root / "run.jsonl")

    async def main() -> None:
        task = asyncio.create_task(sandbox.run_async("true", check=True))
        await asyncio.sleep(0.05)
        assert not task.done()
        fcntl.flock(journal_file, fcntl.LOCK_UN)
        await task

    with open(root / "run.jsonl") as journal_file:
        fcntl.flock(journal_file, fcntl.LOCK_EX)
        asyncio.run(main())


def test_a_cancelled_wait_leaves_the_command_running(sandbox: Sandbox) -> None:
    async def main() -> None:
        async with await sandbox.create_subprocess_shell("exec sleep 240") as process:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(process.wait(), 0.02)
            process.terminate()
        assert process.returncode == -signal.SIGTERM

    asyncio.run(main())


def test_the_end_of_the_event_loop_ends_the_jail(sandbox: Sandbox) -> None:
    sleeper = Sleeper()

    async def main() -> None:
        await sandbox.create_subprocess_exec(*sleeper.argv, stdout=DEVNULL)
        await asyncio.to_thread(wait_until, sleeper.is_running)

    asyncio.run(main())
    wait_until(lambda: not sleeper.is_running())


def test_a_full_default_executor_delays_nothing(sandbox: Sandbox) -> None:
    async def main() -> None:
        loop, is_finished = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        blocker = loop.run_in_executor(None, is_finished.wait, 120)
        await sandbox.run_async("true", check=True)
        is_finished.set()
        assert await blocker

    asyncio.run(main())
