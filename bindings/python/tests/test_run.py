"""`Sandbox.run`."""

import errno
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import pytest

import pinfold
from pinfold import DEVNULL, PIPE, STDOUT, Policy, Sandbox
from support import ArmName, Sleeper, list_children, list_descriptors, wait_until

BOTH_STREAMS = "echo out; echo err >&2"
LARGE_INPUT = bytes(range(256)) * 8192


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ("true", {}),
        (Path("/bin/false"), {}),
        (BOTH_STREAMS, {"shell": True, "capture_output": True}),
        (BOTH_STREAMS, {"shell": True, "stdout": PIPE, "stderr": STDOUT}),
        (BOTH_STREAMS, {"shell": True, "stdout": DEVNULL, "stderr": PIPE, "text": True}),
        (["echo $0 $1", "a", "b"], {"shell": True, "stdout": PIPE}),
        ("echo $0", {"shell": True, "executable": "/bin/bash", "stdout": PIPE}),
        (["name", "-c", "echo $0"], {"executable": "sh", "stdout": PIPE}),
        ("kill -TERM $$", {"shell": True}),
        ("yes | head -1", {"shell": True, "capture_output": True}),
        (["cat"], {"input": LARGE_INPUT, "stdout": PIPE}),
        (["cat"], {"input": bytearray(b"ab"), "stdout": PIPE}),
        (["cat"], {"stdin": PIPE, "stdout": PIPE}),
        (["true"], {"input": LARGE_INPUT}),
        (["cat"], {"input": "é\r\nb\rc", "stdout": PIPE, "encoding": "latin-1"}),
        (["printf", b"\xff"], {"stdout": PIPE, "errors": "replace"}),
        (
            ["echo", "\udcff", Path("a b"), "--write"],
            {"stdout": PIPE, "universal_newlines": True, "errors": "surrogateescape"},
        ),
        (["/usr/bin/printenv", "A", "HOME"], {"env": {"A": "b=c"}, "stdout": PIPE}),
        (["pwd"], {"cwd": "/usr", "stdout": PIPE}),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_the_result_equals_that_of_subprocess(
    sandbox: Sandbox, args: Any, options: dict[str, Any]
) -> None:
    expected, actual = subprocess.run(args, **options), sandbox.run(args, **options)
    assert isinstance(actual, subprocess.CompletedProcess)
    for name in ("args", "returncode", "stdout", "stderr"):
        assert getattr(actual, name) == getattr(expected, name)


def test_only_granted_paths_are_readable(arm: ArmName) -> None:
    argv = ["cat", "../outside/secret"]
    assert Sandbox(Policy(read=["."]), arm=arm).run(argv, stderr=DEVNULL).returncode == 1
    granted = Sandbox(Policy(read=[".", "../outside"]), arm=arm)
    assert granted.run(argv, stdout=PIPE).stdout == b"dummy-secret"


def test_streams_are_inherited_or_redirected_to_files(
    sandbox: Sandbox, capfd: pytest.CaptureFixture[str]
) -> None:
    sandbox.run(BOTH_STREAMS, shell=True)
    assert capfd.readouterr() == ("out\n", "err\n")
    sandbox.run(BOTH_STREAMS, shell=True, stderr=STDOUT)
    assert capfd.readouterr() == ("out\nerr\n", "")
    with open("../outside/secret") as source, open("../outside/copy", "w") as destination:
        sandbox.run("cat", stdin=source, stdout=destination)
        sandbox.run(
            ["bash", "-c", f"echo ! >&{destination.fileno()}"], pass_fds=[destination.fileno()]
        )
    assert Path("../outside/copy").read_text() == "dummy-secret!\n"


def test_a_process_without_standard_streams_passes_no_other_file() -> None:
    script = """
import os, pinfold
os.close(0), os.close(1)
secret = open("../outside/secret")
assert secret.fileno() == 0
sandbox = pinfold.Sandbox(pinfold.Policy(write=["."]), journal="../run.jsonl")
sandbox.run("cat >copy; echo x", shell=True, check=True)
os.write(1, b"printed\\n")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert Path("copy").read_text() == ""
    assert pinfold.journal.verify("../run.jsonl")["events"] > 0


def test_the_environment_is_the_policys_with_extra_env(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("PASSED", "REMOVED", "TOKEN"):
        monkeypatch.setenv(name, "dummy")
    sandbox = Sandbox(Policy(read=["."], env=["PASSED", "REMOVED"]))
    extra_env = {"ADDED": "1", "REMOVED": None}
    lines = sandbox.run("env", extra_env=extra_env, stdout=PIPE, text=True).stdout.splitlines()
    assert {"ADDED=1", "PASSED=dummy"} <= set(lines)
    assert not {"REMOVED=dummy", "TOKEN=dummy"} & set(lines)


def test_check_raises_and_a_result_pickles(sandbox: Sandbox) -> None:
    with pytest.raises(subprocess.CalledProcessError) as raised:
        sandbox.run("echo a; exit 3", shell=True, check=True, stdout=PIPE)
    assert (raised.value.returncode, raised.value.stdout) == (3, b"a\n")
    assert pickle.loads(pickle.dumps(sandbox.run(["echo"], stdout=PIPE))).stdout == b"\n"


def test_a_timeout_ends_the_jail(arm: ArmName) -> None:
    sleeper = Sleeper()
    with pytest.raises(subprocess.TimeoutExpired) as raised:
        Sandbox(Policy(read=["."]), arm=arm).run(sleeper.argv, timeout=0.3, stdout=PIPE)
    assert raised.value.timeout == 0.3
    assert b"started\n".startswith(raised.value.stdout or b"")
    assert not sleeper.is_running()


def test_keyboard_interrupt_ends_the_jail(arm: ArmName) -> None:
    sleeper, children = Sleeper(), list_children()

    # This thread runs only if `run` has released the GIL.
    def interrupt_when_running() -> None:
        wait_until(sleeper.is_running)
        os.kill(os.getpid(), signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt_when_running)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        Sandbox(Policy(read=["."]), arm=arm).run(sleeper.argv, stdout=PIPE)
    thread.join()
    signal.signal(signal.SIGINT, previous_handler)
    assert not sleeper.is_running()
    assert list_children() <= children


def test_a_limit_is_reported_as_the_kill_cause(sandbox: Sandbox) -> None:
    argv = ["dd", "if=/dev/zero", "of=file", "bs=4096", "count=4", "status=none"]
    assert sandbox.run(argv, check=True).kill_cause is None
    result = sandbox.run(argv, max_file_size=4096)
    assert (result.returncode, result.kill_cause) == (-signal.SIGXFSZ, "file_size")


def test_an_explanation_uses_python_syntax(sandbox: Sandbox, root: Path) -> None:
    result = sandbox.run(["cat", root / "outside/secret"], explain=True, stderr=DEVNULL)
    assert result.explanation is not None
    assert f'Policy(read=["{root}/outside' in result.explanation["text"]


@pytest.mark.parametrize(
    ("args", "options", "error_class", "text"),
    [
        ([], {}, ValueError, "`args` is empty"),
        (["touch", 1], {}, TypeError, "not int"),
        (["touch", "a\0"], {}, ValueError, "NUL"),
        (None, {"preexec_fn": print}, TypeError, "preexec_fn"),
        (None, {"timeout": -1}, ValueError, "timeout"),
        (None, {"timeout": float("nan")}, ValueError, "finite"),
        (None, {"max_memory": "1G"}, ValueError, "max_memory"),
        (None, {"input": "text"}, TypeError, "bytes-like"),
        (None, {"input": b"", "stdin": PIPE}, ValueError, "stdin and input"),
        (None, {"capture_output": True, "stdout": PIPE}, ValueError, "capture_output"),
        (None, {"encoding": "absent"}, LookupError, "absent"),
        (None, {"stdout": 987}, OSError, "descriptor 987"),
        (None, {"pass_fds": [-1]}, OSError, "descriptor -1"),
    ],
)
def test_an_invalid_argument_starts_nothing(
    sandbox: Sandbox, args: Any, options: dict[str, Any], error_class: type[Exception], text: str
) -> None:
    sandbox.run("true")
    gc.collect()
    descriptors = list_descriptors()
    with pytest.raises(error_class, match=text):
        sandbox.run(["touch", "file"] if args is None else args, **options)
    assert os.listdir() == []
    assert list_descriptors() == descriptors


def test_a_program_that_cannot_start_raises_the_builtin_exception(sandbox: Sandbox) -> None:
    with pytest.raises(pinfold.ProgramNotFoundError, match="shell=True") as raised:
        sandbox.run("echo hello")
    assert isinstance(raised.value, FileNotFoundError)
    assert raised.value.errno == errno.ENOENT
    Path("data").write_text("")
    with pytest.raises(PermissionError) as cannot_run:
        sandbox.run("./data")
    assert isinstance(cannot_run.value, pinfold.CannotRunError)
