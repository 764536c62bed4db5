"""An output folder that appears whole or not at all."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from polyhead.convert.text import File

FORMAT_VERSION = 1
RECORD = "polyhead.json"


class Output:
    """Work goes on in a folder beside the output, and one rename publishes the result.

    Args:
        inputs: The job's models and files, which the output may not touch.
    """

    def __init__(self, path: File, inputs: Sequence[File], overwrite: bool) -> None:
        self.path, self.overwrite = Path(path).resolve(), overwrite
        self.work = self.path.parent / f"{self.path.name}.polyhead-partial"
        self.checkpoint = self.work / "checkpoint.safetensors"
        self._scratch, self._lock = self.work / "scratch", FileLock(self.work / "lock", timeout=0)
        for given in (Path(name).resolve() for name in inputs if Path(name).exists()):
            if any(
                given.is_relative_to(ours) or ours.is_relative_to(given) for ours in (self.path, self.work)
            ):
                raise ValueError(f"the output {self.path} overlaps the input {given}: choose another folder")
        if self.path == Path.cwd() or os.path.ismount(self.path):  # A rename is to take its place.
            raise ValueError(f"{self.path} is the current folder or a mount point: name a new folder in it")
        self._check_free()

    def __enter__(self) -> "Output":
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise FileExistsError(f"another process is writing {self.path}") from None
        shutil.rmtree(self._scratch, ignore_errors=True)  # From a run that was killed.
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._lock.release()
        if not self.checkpoint.exists():
            shutil.rmtree(self.work, ignore_errors=True)

    def _check_free(self) -> None:
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return
        if not (self.path / RECORD).is_file():
            raise FileExistsError(f"{self.path} exists, and is no output of polyhead: choose another folder")
        if not self.overwrite:
            raise FileExistsError(f"{self.path} exists: choose another folder, or pass --overwrite")
        written = json.loads((self.path / RECORD).read_bytes()).get("files", ())
        if added := sorted({file.name for file in self.path.iterdir()} - {RECORD, *written}):
            raise FileExistsError(
                f"{self.path} holds {added[0]}, which polyhead did not write: move it first"
            )

    def check_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.work).free):
            raise OSError(
                f"{self.path} needs {needed / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free"
            )

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A place to write a file or a folder, which is on the disk when the block ends."""
        self._scratch.mkdir(exist_ok=True)
        path = self._scratch / name
        try:
            yield path
        except Exception as error:  # The libraries in Rust have no OSError for a full disk.
            if not isinstance(error, OSError | SafetensorError) and type(error) is not Exception:
                raise
            raise OSError(f"cannot write {self.path}: {error}") from error
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            with open(file, "rb+") as opened:
                os.fsync(opened.fileno())

    def publish(
        self,
        model: Any,
        tokenizer: Any,
        settings: dict[str, Any],
        terms: dict[str, bytes],
        record: dict[str, Any],
    ) -> None:
        """`settings` are added to the model's config, and the files in `terms` to its folder."""
        with self.writing("model") as folder:
            # `save_pretrained` may refuse generation settings that the source was published with.
            generation, model.generation_config = model.generation_config, type(model.generation_config)()
            model.save_pretrained(folder)
            model.generation_config = generation
            generation.to_json_file(folder / "generation_config.json")
            tokenizer.save_pretrained(folder)
            _write(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | settings)
            for name, content in terms.items():
                (folder / name).write_bytes(content)
            files = sorted(file.name for file in folder.iterdir())
            _write(folder / RECORD, {"format_version": FORMAT_VERSION, "files": files, **record})
        self._check_free()
        if self.path.exists():
            self.path.rename(self._scratch / "replaced")
        folder.rename(self.path)


def _write(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
