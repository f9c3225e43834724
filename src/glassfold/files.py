"""Opens files and pipes, gzipped or not, and writes files so that a failure leaves the old one."""

import contextlib
import functools
import gzip
import io
import json
import os
import secrets
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import glassfold.limits as limits
from glassfold.errors import GlassfoldError
from glassfold.stopping import if_cut_short

PathLike = str | os.PathLike[str]
STANDARD_INPUT = "-"
BLOCK = 2**20
_OUTPUT_ENDINGS = (".gf", ".csv", ".html", ".svg", ".onnx")  # never read from a folder of pictures


def existing(path: PathLike) -> Path:
    """Return the path, and refuse one where there is no file or folder."""
    path = Path(path)
    if not path.exists():
        raise GlassfoldError(f"There is no file or folder {path}.")
    return path


def is_onnx(path: PathLike) -> bool:
    return Path(path).name.lower().endswith((".onnx", ".onnx.gz"))


def source_name(path: PathLike) -> str:
    """Return a path's name for use in messages, where "-" is called standard input."""
    return "standard input" if os.fspath(path) == STANDARD_INPUT else str(path)


@functools.cache
def _spool(pipe: tuple[str, int] | TextIO) -> BinaryIO:
    """Copy a pipe to a temporary file, since a command may need to read its data several times."""
    copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    with (
        Path(pipe[0]).open("rb")
        if isinstance(pipe, tuple)
        else contextlib.nullcontext(pipe.buffer) as given
    ):
        shutil.copyfileobj(given, copy)
    return copy


@contextlib.contextmanager
def opened(path: PathLike, most: int = sys.maxsize) -> Iterator[io.BufferedReader]:
    """Open a file, a pipe or standard input from its start. Refuse one of over `most` bytes."""
    source: PathLike | int = path
    try:
        if os.fspath(path) == STANDARD_INPUT:
            if sys.stdin is None or sys.stdin.isatty():
                raise GlassfoldError("The name - means standard input, but nothing is piped in.")
            source = os.dup(_spool(sys.stdin).fileno())
        elif existing(path).is_dir():
            raise GlassfoldError(f"{path} is a folder, but a file is needed here.")
        elif Path(path).is_fifo():
            source = os.dup(_spool((os.fspath(path), Path(path).stat().st_ino)).fileno())
        elif not Path(path).is_file():
            raise GlassfoldError(f"{path} is not an ordinary file.")
        with open(source, "rb") as file:  # noqa: PTH123
            limits.check_limit(source_name(path), file.seek(0, os.SEEK_END), most, "bytes")
            file.seek(0)
            yield file
    except OSError as error:
        cause = error.strerror or error
        raise GlassfoldError(f"Cannot read {source_name(path)}: {cause}.") from None


def read_bytes(path: PathLike) -> bytes:
    with opened(path, limits.FILE_BYTES) as file:
        return file.read()


class _LimitedGzip(gzip.GzipFile):
    """A gzip reader that stops a decompression bomb, at `limits.GZIP_RATIO` times its size."""

    def read(self, size: int | None = -1) -> bytes:
        zipped = cast(BinaryIO, self.fileobj).tell()
        if self.tell() > max(limits.GZIP_GRACE, limits.GZIP_RATIO * zipped):
            raise GlassfoldError(
                f"{self.name} unzips to over {limits.GZIP_RATIO} times its size, which is "
                "glassfold's limit. If you trust it, unzip it first."
            )
        return super().read(size)

    read1 = read


@contextlib.contextmanager
def unzipped(path: PathLike) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a file, and decompress it if it is gzipped."""
    with opened(path) as file:
        is_zipped = file.peek(2).startswith(b"\x1f\x8b")
        try:
            yield _LimitedGzip(source_name(path), "rb", fileobj=file) if is_zipped else file
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise GlassfoldError(f"{source_name(path)} is a damaged gzip file.") from None


def blocks(path: PathLike) -> Iterator[bytes]:
    with unzipped(path) as content:
        yield from iter(functools.partial(content.read, BLOCK), b"")


def read_unzipped(path: PathLike, most: int | None = None) -> bytes:
    whole, most = io.BytesIO(), most or limits.FILE_BYTES
    with opened(path, most):
        for block in blocks(path):
            limits.check_limit(source_name(path), whole.tell(), most, "bytes")
            whole.write(block)
    return whole.getvalue()


def safetensors_metadata(raw: bytes) -> dict[str, str]:
    """Return the metadata in a safetensors file's bytes, which may have come from a pipe.

    The safetensors library reads metadata only from a file on disk.
    """
    return json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])["__metadata__"]


def check_writable(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse now, before any long work, a path that cannot or must not be written."""
    target = Path(path).resolve()
    if len(os.fsencode(target.name)) > 255:
        raise GlassfoldError(f"Cannot write {path}: its name is too long.")
    if target.is_dir():
        raise GlassfoldError(f"Cannot write {path}: it is a folder.")
    if target.exists() and not target.is_file():
        raise GlassfoldError(f"Cannot write {path}: it is not an ordinary file.")
    if not target.parent.is_dir():
        raise GlassfoldError(f"Cannot write {path}: there is no folder {Path(path).parent}.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise GlassfoldError(f"Cannot write {path}: permission denied.")
    if target.exists() and not os.access(target, os.W_OK):
        raise GlassfoldError(f"Cannot write {path}: it is read-only.")
    for source in (Path(source) for source in inputs if source and target.exists()):
        is_data = target.suffix.lower() not in _OUTPUT_ENDINGS
        is_inside = is_data and source.is_dir() and target.is_relative_to(source.resolve())
        if is_inside or _is_read_from(target, source):
            raise GlassfoldError(f"Cannot write {path}: it is also an input.")
    try:  # permissions say nothing of a read-only disk, and bind no administrator
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise GlassfoldError(f"Cannot write {path}: {error.strerror}.") from None


def _is_read_from(target: Path, source: Path) -> bool:
    with contextlib.suppress(OSError):
        read = os.fstat(0) if str(source) == STANDARD_INPUT else source.stat()
        return os.path.samestat(target.stat(), read)
    return False


def make_folder(path: PathLike) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GlassfoldError(f"Cannot make the folder {path}: {error.strerror}.") from None


def write_atomically(path: PathLike, content: bytes | Iterable[bytes]) -> None:
    """Write a file atomically, so that any failure leaves the old file as it was.

    That includes an error raised while `content` is being generated.
    """
    check_writable(path)
    target = Path(path).resolve()
    for stale in target.parent.glob(".glassfold-*.part"):
        with contextlib.suppress(OSError), _lock(stale, wait=False):  # unlocked: its writer died
            stale.unlink()
    try:
        with _create_draft(target.parent) as draft:
            with draft.open("r+b") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise GlassfoldError(f"Cannot write {path}: {error.strerror}.") from None


@contextlib.contextmanager
def writing_folder(path: PathLike) -> Iterator[Path]:
    """Give a folder to fill, which appears at `path` only if the block succeeds.

    It replaces nothing but an empty folder.
    """
    target = Path(path).resolve()
    try:
        if not target.exists():
            check_writable(path)
        elif not target.is_dir() or any(target.iterdir()) or target == Path.cwd():
            raise GlassfoldError(f"Cannot write {path}: it exists already. Name a new folder.")
        with (
            tempfile.TemporaryDirectory(prefix=".glassfold-", dir=target.parent) as drafts,
            if_cut_short(lambda: shutil.rmtree(drafts)),
        ):
            (draft := Path(drafts) / "draft").mkdir()
            yield draft
            if target.exists():
                target.rmdir()
            draft.rename(target)
    except OSError as error:
        raise GlassfoldError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextlib.contextmanager
def _create_draft(folder: Path) -> Iterator[Path]:
    """Create an empty temporary file, which no other writer removes as stale during the block."""
    draft = folder / f".glassfold-{secrets.token_hex(6)}.part"
    with if_cut_short(draft.unlink), contextlib.ExitStack() as stack:
        stack.callback(draft.unlink, missing_ok=True)
        while not draft.exists():  # another save may remove it just before it is locked
            draft.touch(exist_ok=False)
            with contextlib.suppress(OSError):  # where nothing can be locked, nothing is removed
                stack.enter_context(_lock(draft, wait=True))
        yield draft


@contextlib.contextmanager
def _lock(path: Path, wait: bool) -> Iterator[None]:
    """Lock a file for the block. A killed process loses its lock.

    Windows needs no lock, because it refuses to remove an open file.
    """
    if sys.platform == "win32":
        yield
    else:
        import fcntl

        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield


def processor_features() -> list[str]:
    """Return the processor's instruction sets as Linux lists them, or [] on other systems."""
    about = Path("/proc/cpuinfo")
    lines = about.read_text().split("\n\n")[0].lower().split("\n") if about.exists() else []
    return " ".join(line for line in lines if line.startswith(("flags", "features"))).split()
