"""Recording what commands and guards change, showing it, and undoing it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Self

from . import _native
from ._errors import create_error
from ._types import FileState, RollbackReport, SaveFailure, StrPath


@dataclass(frozen=True)
class Change:
    """One changed path, with the keys of `pinfold diff --json`."""

    path: str
    op: str
    content_changed: bool
    renamed_from: str | None
    before: FileState | None = field(repr=False)
    after: FileState | None = field(repr=False)
    _diff: _native.Diff = field(repr=False, compare=False)
    _index: int = field(repr=False, compare=False)

    def read_before(self) -> bytes | None:
        """Returns the contents before the change, or `None` if they are not available."""
        return self._diff.read_before(self._index)

    def read_after(self) -> bytes | None:
        """Returns the contents after the change, or `None` if they are not available."""
        return self._diff.read_after(self._index)


class Checkpoint:
    """A stored checkpoint. Its attributes have the values from when it was opened."""

    def __init__(self, native: _native.Checkpoint) -> None:
        details = native.describe()
        self._native = native
        self.id: str = details["id"]
        self.state: str = details["state"]
        self.directory: str = details["directory"]
        self.description: str = details["command"]
        self.rollback_of: str | None = details["rollback_of"]
        self.started = datetime.fromisoformat(details["started"])
        self.expires = datetime.fromisoformat(details["expires"])
        self.size: int = details["size"]

    def diff(self) -> list[Change]:
        """Returns the changes, sorted by path."""
        diff = self._native.diff()
        return [
            Change(**details, _diff=diff, _index=index)
            for index, details in enumerate(diff.list_changes())
        ]

    def rollback(
        self, paths: Iterable[StrPath] | None = None, *, force: bool = False
    ) -> RollbackReport:
        """Undoes every change, or those at and beneath `paths`.

        If something else has changed one of the paths since, it raises `ConflictError` and changes
        nothing, unless `force` is set.
        """
        details = self._native.roll_back({"paths": paths, "force": force})
        is_restored = details.pop("restored")
        report: RollbackReport = details
        if is_restored:
            return report
        conflicts = report["conflicts"]
        message = f"cannot roll back checkpoint {self.id}: {conflicts[0]['message']}"
        if len(conflicts) > 1:
            message += f", and {len(conflicts) - 1} more conflicts"
        hint = "to discard the later changes: force=True"
        raise create_error(
            {
                "kind": "conflict",
                "message": message,
                "hints": [hint],
                "text": f"{message}\n  hint: {hint}",
                "path": conflicts[0]["path"],
                "conflicts": conflicts,
            }
        )

    def remove(self) -> None:
        """Removes the checkpoint from its store."""
        self._native.remove()

    def __repr__(self) -> str:
        return f"<pinfold.Checkpoint: {self.id} {self.state} in {self.directory!r}>"


class Recording:
    """A checkpoint that is being recorded. Leaving its `with` block finishes it."""

    def __init__(self, native: _native.Recording) -> None:
        self._native = native
        self.id = native.get_id()

    @property
    def failure(self) -> SaveFailure | None:
        """The changes that were refused so far because they could not be saved."""
        return self._native.get_failure()

    def finish(self) -> Checkpoint:
        """Ends the recording if it has not ended, and returns its checkpoint."""
        return Checkpoint(self._native.finish())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, exception: object, traceback: object) -> None:
        self.finish()


class CheckpointStore:
    """A directory of checkpoints. The default is the one that the `pinfold` command uses.

    `max_size` is in bytes, and `retention` in seconds.
    """

    def __init__(
        self,
        directory: StrPath | None = None,
        *,
        max_size: int | None = None,
        retention: float | None = None,
    ) -> None:
        options = {"directory": directory, "max_size": max_size, "retention": retention}
        self._native = _native.Store(options)
        self.directory: Path = self._native.get_directory()

    def begin(self, directory: StrPath = ".", description: str = "") -> Recording:
        """Begins a checkpoint for `Sandbox.with_checkpoint`. `latest` finds it by `directory`."""
        return Recording(self._native.begin(directory, description))

    def get(self, checkpoint_id: str) -> Checkpoint:
        """Returns the one checkpoint whose id starts with `checkpoint_id`."""
        return Checkpoint(self._native.get(checkpoint_id))

    def latest(self, directory: StrPath = ".") -> Checkpoint | None:
        """Returns the newest checkpoint of `directory` that has not been rolled back."""
        native = self._native.find_latest(directory)
        return None if native is None else Checkpoint(native)

    def prune(self) -> int:
        """Removes the expired checkpoints, and returns their number."""
        return self._native.prune()

    def list(self) -> list[Checkpoint]:
        """Returns the checkpoints, newest first."""
        return [Checkpoint(native) for native in self._native.list_checkpoints()]
