"""Finding out, as a job is submitted, which commit, code and data it is made from."""

import hashlib
import os
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from subprocess import DEVNULL

from ...config.errors import BadInput
from ...config.references import transforms, user_file
from ...config.schema import Config
from ...data.readers.files import find_files, is_lerobot, lerobot_files
from ...data.store import Summary
from ...protocol.provenance import Fields, hub_revisions, record_submission, submitted
from ...protocol.run.directory import Run
from ...protocol.run.parts import code_of, model_of
from ...protocol.run.submission import Submission

_GIT_SECONDS = 30


def record(run: Run, draft: Submission, config: Config, config_file: Path | None = None) -> None:
    """Write the record of a submission that is frozen, and not published yet."""
    earlier, copies = run.submissions(), draft.origin.code
    code = {Path(name): run.root / copy for name, copy in copies.items() if copy.endswith(".py")}
    own = [*filter(None, [config_file]), *code, *map(Path, _transform_files(config).values())]
    last_git = submitted(earlier[-1]).get("git") if earlier else None
    places = [*(file.parent for file in own), *([last_git["folder"]] if last_git else []), "."]
    parts = [model_of(run), *code_of(run, draft)]
    fields = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "slurmrl": version("slurmrl"),
        "git": _git_state(map(Path, places), own),
        "code": {str(name): sha256_of([copy]) for name, copy in code.items()},
        "code_from": next((s.number for s in earlier if s.origin.code == copies), draft.number),
        "revisions": hub_revisions(facts for part in parts for facts in part.listing.values()),
        "data": _data_sets(run, config, earlier),
    }
    record_submission(draft, fields)


def sha256_of(paths: Sequence[Path]) -> str | None:
    """Return a file's SHA-256. For several it is that of their hashes, each on a line."""
    digests = []
    for path in paths:
        if not path.is_file():  # a pipe gives its rows only once
            return None
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(digests) < 2:
        return next(iter(digests), None)
    return hashlib.sha256("".join(f"{digest}\n" for digest in digests).encode()).hexdigest()


def files_of_set(config: Config, key: str) -> dict[str, tuple[Path, ...]]:
    """Return the files that make a data set's rows, by the field that records their hash."""
    source, found = config.data.sources[key], list[Path]()
    if is_lerobot(source.path):  # its statistics stand for frames that may take hours to read
        found = lerobot_files(Path(source.path), ["meta"])
    elif os.path.isabs(source.path):
        with suppress(BadInput):  # they are gone
            found = [f.path for f in find_files(source, key, key.startswith("data.train")).files]
    named = _transform_files(config)
    transform = named.get(f"{key}.transform" if source.transform else "data.transform")
    return {
        "sha256": tuple(dict.fromkeys(found)),  # an archive has several members
        "transform_sha256": (Path(transform),) if transform else (),
    }


def _data_sets(run: Run, config: Config, earlier: list[Submission]) -> list[Fields]:
    """Files are hashed only for rows that were just read from them, since they may change later."""
    known = {each["rows_hash"]: each for s in earlier for each in submitted(s).get("data", ())}
    was_prepared = all(submission.origin.data != run.data.name for submission in earlier)
    entries, reports = [], Summary.read(run.data).reports()
    for (key, source), report in zip(config.data.sources.items(), reports, strict=True):
        rows_hash = None if report["id"] == report["name"] else report["id"]  # format 1 has none
        entry = {name: report[name] for name in ("name", "split", "rows", "held_out")}
        entry |= {"path": source.path or None, "rows_hash": rows_hash}
        for field, paths in files_of_set(config, key).items():
            if rows_hash and rows_hash in known:
                entry[field] = known[rows_hash][field]
            else:
                entry[field] = sha256_of(paths) if rows_hash and was_prepared else None
        entries.append(entry)
    return entries


def _transform_files(config: Config) -> dict[str, str]:
    return {key: file for key, fn in transforms(config).items() if (file := user_file(fn))}


def _git_state(places: Iterable[Path], own: list[Path]) -> Fields | None:
    """Describe the first repository that holds one of `places`. Its remotes are never read.

    Untracked files make it dirty only if they are among the run's `own`, since runs and data often
    lie in a repository without being ignored.
    """
    for place in dict.fromkeys(places):
        if found := _git(place, "rev-parse", "--show-toplevel", "--verify", "HEAD"):
            folder, _, commit = found.rstrip("\n").rpartition("\n")
            within = [str(real) for f in own if (real := f.resolve()).is_relative_to(folder)]
            changes = _git(Path(folder), "status", "--porcelain", "--untracked-files=no")
            lists = ("ls-files", "--others", "--", *within)
            untracked = _git(Path(folder), *lists) if within else ""
            is_dirty = None if None in (changes, untracked) else bool(changes or untracked)
            return {"folder": folder, "commit": commit, "dirty": is_dirty}
    return None


def _git(folder: Path, *arguments: str) -> str | None:
    """Return git's output, or None if git is missing, fails or is slow."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
    with suppress(OSError, subprocess.SubprocessError):
        options: Fields = {"stdin": DEVNULL, "stderr": DEVNULL, "timeout": _GIT_SECONDS}
        return os.fsdecode(subprocess.check_output(command, **options))
    return None
