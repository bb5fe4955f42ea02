"""The caller's own file access, under a sandbox's policy."""

import os
from typing import IO, Any, BinaryIO, Literal, TextIO, overload

from . import _native
from ._command import Codec, to_bytes
from ._types import Access, StrPath


class Guard:
    """File access under a policy. `Sandbox.guard` creates it.

    Each method checks the file to which its path resolves, and then operates on that file's
    descriptor. It raises `DeniedError` if the policy refuses the access. A relative path starts at
    the policy's `cwd`, and `~` and variables are expanded.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Guard) -> None:
        self._native = native

    @overload
    def open(
        self,
        file: StrPath,
        mode: Literal["r", "w", "a", "x", "r+", "w+", "a+", "x+", "rt", "wt"] = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> TextIO: ...
    @overload
    def open(
        self,
        file: StrPath,
        mode: Literal["rb", "wb", "ab", "xb", "r+b", "w+b", "a+b", "x+b"],
        buffering: int = -1,
    ) -> BinaryIO: ...
    @overload
    def open(
        self,
        file: StrPath,
        mode: str,
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]: ...
    def open(
        self,
        file: StrPath,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """Like the built-in `open`, but `file` cannot be a descriptor."""
        # For an integer, `open` would not call the opener.
        path = os.fspath(file)
        return open(path, mode, buffering, encoding, errors, newline, True, self._native.open)

    def read_bytes(self, path: StrPath) -> bytes:
        """Like `Path.read_bytes`."""
        return self._native.read(path)

    def read_text(self, path: StrPath, encoding: str = "utf-8", errors: str = "strict") -> str:
        """Like `Path.read_text`."""
        return Codec(encoding, errors).decode(self._native.read(path))

    def write_bytes(
        self, path: StrPath, data: bytes | bytearray | memoryview, *, atomic: bool = False
    ) -> int:
        """Like `Path.write_bytes`. With `atomic`, a reader sees the old or the new contents."""
        contents = to_bytes(data)
        self._native.write(path, contents, atomic)
        return len(contents)

    def write_text(
        self,
        path: StrPath,
        data: str,
        encoding: str = "utf-8",
        errors: str = "strict",
        *,
        atomic: bool = False,
    ) -> int:
        """Like `Path.write_text`. With `atomic`, a reader sees the old or the new contents."""
        self._native.write(path, str.encode(data, encoding, errors), atomic)
        return len(data)

    def stat(self, path: StrPath, *, follow_symlinks: bool = True) -> os.stat_result:
        """Like `os.stat`."""
        fields, block_fields, times = self._native.stat(path, follow_symlinks)
        named_fields: dict[str, float] = dict(
            zip(("st_blksize", "st_blocks", "st_rdev"), block_fields, strict=True)
        )
        for name, nanoseconds in zip(("st_atime", "st_mtime", "st_ctime"), times, strict=True):
            seconds, fraction = divmod(nanoseconds, 10**9)
            fields.append(seconds)
            named_fields |= {name: seconds + fraction * 1e-9, f"{name}_ns": nanoseconds}
        return os.stat_result(fields, named_fields)

    def exists(self, path: StrPath) -> bool:
        """Whether `path` exists. A path that is not readable raises, even if it is absent."""
        return self._native.exists(path)

    def listdir(self, path: StrPath = ".") -> list[str]:
        """Like `os.listdir`. Denied names are listed, as they are in a jail."""
        return self._native.list_directory(path)

    def mkdir(self, path: StrPath) -> None:
        """Like `os.mkdir`."""
        self._native.create_directory(path, False)

    def makedirs(self, path: StrPath) -> None:
        """Like `os.makedirs` with `exist_ok=True`."""
        self._native.create_directory(path, True)

    def remove(self, path: StrPath) -> None:
        """Like `os.remove`."""
        self._native.remove_file(path)

    def rmdir(self, path: StrPath) -> None:
        """Like `os.rmdir`."""
        self._native.remove_directory(path, False)

    def rmtree(self, path: StrPath) -> None:
        """Like `shutil.rmtree`."""
        self._native.remove_directory(path, True)

    def rename(self, src: StrPath, dst: StrPath) -> None:
        """Like `os.rename`."""
        self._native.rename(src, dst)

    def link(self, src: StrPath, dst: StrPath) -> None:
        """Like `os.link`."""
        self._native.create_hard_link(src, dst)

    def symlink(self, src: StrPath, dst: StrPath) -> None:
        """Like `os.symlink`."""
        self._native.create_symlink(src, dst)

    def readlink(self, path: StrPath) -> str:
        """Like `os.readlink`."""
        return self._native.read_link(path)

    def check(self, access: Access, path: StrPath) -> str:
        """Returns the grant that allows `access` to `path`, or raises `DeniedError`.

        The path can change afterwards, so use the guard's own methods for the access.
        """
        return self._native.check(access, path)

    def is_granted(self, access: Access, path: StrPath) -> bool:
        """Whether every layer grants `access` to `path`, and no deny covers it."""
        return self._native.is_granted(access, path)
