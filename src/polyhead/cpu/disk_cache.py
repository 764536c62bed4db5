"""Keeps compiled code in a folder that processes share. A failure here only costs a later compile."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

import platformdirs

MOST_BYTES, MOST_FILES = 2**27, 2048
_DIGEST = hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{32}\.(kernel|[0-9a-f]{16}\.draft)")


def path_of(identity: str) -> Path:
    folder = os.environ.get("POLYHEAD_CACHE") or platformdirs.user_cache_dir("polyhead")
    return Path(folder) / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.kernel"


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The time of its last use. Many file systems keep none of reading.
    seal, code = stored[:_DIGEST], stored[_DIGEST:]
    return code if seal == _seal(path, code) else None


def write(path: Path, code: bytes) -> None:
    """Atomically, so that readers see a whole file or none."""
    draft = path.with_suffix(f".{os.urandom(8).hex()}.draft")
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_seal(path, code) + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
            _prune(path.parent)


def _prune(folder: Path) -> None:
    """Deletes the files that have gone longest unused, of those past the limits. It needs no lock, as a
    process reads a file whole and does not look at it again."""
    files = []
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # Another process may be pruning too.
                if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(files, reverse=True), 1):
        total += size
        if total > MOST_BYTES or count > MOST_FILES:
            with contextlib.suppress(OSError):
                os.unlink(path)
