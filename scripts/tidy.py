"""Runs clang-tidy on the files named, or on all, but for those that have passed with the same content."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# From this release on it passes over system headers, which were most of its time.
TIDY = "clang-tidy-22"
ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "castiron-tidy")


def output_of(command: list[str], folder: str | Path = ROOT) -> bytes:
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout


def content_key(entry: dict[str, str], settings: bytes) -> str:
    """A hash of all that the file includes, comments too, wherever the checkout lies."""
    words = shlex.split(entry["command"])
    preprocess = [*words[: words.index("-o")], "-E", "-P", "-C", entry["file"]]
    source = output_of(preprocess, entry["directory"]).replace(os.fsencode(ROOT), b"")
    return hashlib.sha256(settings + source).hexdigest()


def passes(entry: dict[str, str], build: Path, settings: bytes) -> bool:
    stamp = CACHE / content_key(entry, settings)
    if not stamp.exists():
        command = [TIDY, "--quiet", "-p", str(build), entry["file"]]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        stamp.touch()
    return True


def main(build: Path, names: list[str]) -> int:
    CACHE.mkdir(parents=True, exist_ok=True)
    settings = output_of([TIDY, "--version"]).split(b"Host")[0] + (ROOT / ".clang-tidy").read_bytes()
    entries = {entry["file"]: entry for entry in json.loads((build / "compile_commands.json").read_text())}
    # These need ONNX Runtime's headers, which only `make test-hosts` fetches.
    clients = [":!examples/onnxruntime", ":!bench/onnxruntime_client.cpp"]
    tracked = output_of(["git", "ls-files", "*.cpp", *clients]).decode().splitlines()
    files = [str(ROOT / name) for name in names or tracked]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(lambda file: passes(entries[file], build, settings), files)).count(False)
    print(f"clang-tidy: {failures} of {len(files)} files have findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
