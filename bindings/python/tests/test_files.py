"""The guard, the journal and checkpoints."""

import errno
import os
import pickle
import threading
from pathlib import Path
from typing import Any

import pytest

import pinfold
from pinfold import Policy, Sandbox
from support import ArmName


def test_the_guard_operates_on_granted_files(sandbox: Sandbox) -> None:
    guard = sandbox.guard()
    guard.makedirs("a/b")
    guard.mkdir("empty")
    assert guard.write_text("a/file", "é\r\n") == 3
    assert guard.read_text("a/file") == Path("a/file").read_text(encoding="utf-8")
    guard.write_bytes(Path("a/file"), bytearray(b"1"), atomic=True)
    with guard.open("a/file", "a") as appended:
        appended.write("2")
    with guard.open("a/file", "r+b") as updated:
        assert updated.read() == b"12"
        updated.write(b"3")
    with pytest.raises(FileExistsError):
        guard.open("a/file", "x")
    guard.rename("a/file", "file")
    guard.link("file", "hard")
    guard.symlink("file", "soft")
    assert (guard.readlink("soft"), guard.read_bytes("hard")) == ("file", b"123")
    for follows in (True, False):
        actual = guard.stat("soft", follow_symlinks=follows)
        assert actual.__reduce__() == os.stat("soft", follow_symlinks=follows).__reduce__()
    guard.remove("hard")
    guard.rmdir("empty")
    guard.rmtree("a")
    assert sorted(guard.listdir()) == ["file", "soft"]
    assert (guard.exists("file"), guard.exists("a")) == (True, False)
    assert guard.check("write", "file").startswith("write ")


def test_the_guard_denies_what_the_policy_denies(root: Path) -> None:
    Path(".env").write_text("dummy-secret")
    Path("link").symlink_to("../outside/secret")
    guard = Sandbox(Policy(write=["."], deny=[".env"])).guard()
    for name in (".env", "link"):
        with pytest.raises(pinfold.DeniedError) as raised:
            guard.read_text(name)
        assert isinstance(raised.value, PermissionError)
        assert (raised.value.errno, raised.value.access) == (errno.EACCES, "read")
        with pytest.raises(pinfold.DeniedError):
            guard.open(name, "w")
        assert Path(name).read_text() == "dummy-secret"
    descriptor: Any = 0
    with pytest.raises(TypeError):
        guard.open(descriptor)


def test_a_failed_system_call_raises_the_builtin_exception(sandbox: Sandbox) -> None:
    with pytest.raises(FileNotFoundError) as raised:
        sandbox.guard().read_bytes("absent")
    restored = pickle.loads(pickle.dumps(raised.value))
    assert type(restored) is type(raised.value)
    assert isinstance(restored, pinfold.OperationError)
    assert (restored.errno, restored.filename) == (errno.ENOENT, "absent")
    with pytest.raises(IsADirectoryError):
        sandbox.guard().read_bytes(".")


def test_a_blocked_guard_releases_the_gil(sandbox: Sandbox) -> None:
    os.mkfifo("fifo")
    guard = sandbox.guard()
    writer = threading.Thread(target=guard.write_text, args=("fifo", "text"))
    writer.start()
    assert guard.read_text("fifo") == "text"
    writer.join()


def test_the_journal_is_read_and_verified(root: Path) -> None:
    path = root / "run.jsonl"
    Sandbox(Policy(read=["."]), journal=path).run(["true", b"\xff"])
    records = list(pinfold.journal.read(path))
    assert records[-2]["argv"] == ["true", "\udcff"]
    verified = pinfold.journal.verify(path)
    assert verified["events"] == len(records)

    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:-1]))
    with pytest.raises(pinfold.JournalError):
        pinfold.journal.verify(path, verified["head"])
    path.write_bytes(b"".join(lines[:1] + lines[2:]))
    with pytest.raises(pinfold.JournalError) as raised:
        pinfold.journal.verify(path)
    assert raised.value.line == 2
    with pytest.raises(FileNotFoundError):
        pinfold.journal.read(root / "absent")


def test_a_checkpoint_lists_and_undoes_changes(arm: ArmName, root: Path) -> None:
    Path("file").write_text("before")
    store = pinfold.CheckpointStore(root / "store")
    with store.begin(description="edit") as recording:
        sandbox = Sandbox(Policy(write=["."]), arm=arm).with_checkpoint(recording)
        sandbox.run("printf after >file", shell=True, check=True)
        sandbox.guard().write_text("new", "")
    assert recording.failure is None
    checkpoint = store.get(recording.id)
    assert (checkpoint.description, checkpoint.state) == ("edit", "recorded")
    modified, created = checkpoint.diff()
    assert (modified.path, modified.op, created.op) == (f"{root}/ws/file", "modify", "create")
    assert (modified.read_before(), modified.read_after()) == (b"before", b"after")

    Path("file").write_text("a later edit")
    with pytest.raises(pinfold.ConflictError, match="force=True") as raised:
        checkpoint.rollback()
    assert [conflict["path"] for conflict in raised.value.conflicts] == [modified.path]
    checkpoint.rollback(["new"])
    assert (os.listdir(), Path("file").read_text()) == (["file"], "a later edit")
    checkpoint.rollback(force=True)
    assert Path("file").read_text() == "before"

    assert (store.latest(), store.prune()) == (None, 0)
    checkpoint.remove()
    assert {listed.rollback_of for listed in store.list()} == {checkpoint.id}
