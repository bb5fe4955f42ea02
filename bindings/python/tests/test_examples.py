"""The manual's examples, the Dask example and the bundled command."""

import re
import subprocess
import sys
from pathlib import Path

import pinfold
from support import REPOSITORY, TEST_TIMEOUT


def run_python(*args: str | Path) -> str:
    return subprocess.check_output([sys.executable, "-B", *args], text=True, timeout=TEST_TIMEOUT)


def test_the_manuals_examples_run_in_order() -> None:
    Path("Makefile").write_text("all:\n\tmkdir -p out; echo built >out/report.txt\n")
    Path(".env").write_text("TOKEN=dummy\n")
    manual = (REPOSITORY / "docs/python.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    assert len(examples) > 3
    run_python("-W", "error", "-c", "\n".join([*examples, 'assert text == "built\\n"']))


def test_dask_workers_run_jailed_tasks(root: Path) -> None:
    output = run_python(REPOSITORY / "bindings/python/examples/dask_cluster.py", root / "cluster")
    assert output.splitlines() == [
        "square: 144",
        "count: 100",
        "trespass: CalledProcessError",
        "symlink: DeniedError",
    ]
    assert (root / "cluster/tasks/symlink/result").read_text() == "dummy-secret\n"
    pinfold.journal.verify(root / "cluster/run.jsonl")
    records = pinfold.journal.read(root / "cluster/run.jsonl")
    assert sum(record["event"] == "exec" for record in records) == 4


def test_the_command_is_installed() -> None:
    command = Path(sys.executable).with_name("pinfold")
    assert pinfold.__version__ in subprocess.check_output([command, "--version"], text=True)
    assert run_python("-m", "pinfold", "run", "--", "echo", "jailed") == "jailed\n"
