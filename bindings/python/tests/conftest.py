import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

import pinfold
from support import ARMS, ArmName


@pytest.fixture(autouse=True)
def root(monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """A directory with `ws` as the working directory, `home` and `outside/secret`."""
    # A jail has its own /tmp.
    with tempfile.TemporaryDirectory(prefix="pinfold-test.", dir="/var/tmp") as name:
        directory = Path(name).resolve()
        for child_name in ("ws", "home", "outside"):
            (directory / child_name).mkdir()
        (directory / "outside/secret").write_text("dummy-secret")
        monkeypatch.setenv("HOME", str(directory / "home"))
        monkeypatch.delenv("XDG_STATE_HOME", raising=False)
        monkeypatch.chdir(directory / "ws")
        yield directory
        monkeypatch.undo()


@pytest.fixture(params=ARMS)
def arm(request: pytest.FixtureRequest) -> ArmName:
    name: ArmName = request.param
    return name


@pytest.fixture
def sandbox(root: Path) -> pinfold.Sandbox:
    return pinfold.Sandbox(pinfold.Policy(write=["."]))
