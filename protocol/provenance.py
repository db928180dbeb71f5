"""What a run was made from and what it ran with. docs/provenance.md describes the fields.

Training needs none of these records, so one that is missing or damaged is read as unknown.
"""

import json
import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import xxhash

from . import files
from .run.directory import Run
from .run.file_facts import FileFacts
from .run.parts import is_weights, model_of
from .run.submission import Submission

Fields = dict[str, Any]
CARD, STAGES = "README.md", "slurmrl.json"
"""An export's model card, and the same for programs. They are the user's to edit or delete."""
_SUBMITTED, _PACKAGES = "provenance.json", "packages-"
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})(?:/[^/]+){1,2}$")
_INSTALLED = re.compile(r"([^-]+)-([^-]+)(-py[^-]*)?\.(dist|egg)-info")


def record_submission(submission: Submission, fields: Fields) -> None:
    files.write_json(submission.folder / _SUBMITTED, fields)


def submitted(submission: Submission) -> Fields:
    """Return what the login node recorded, which is nothing in format 1."""
    with suppress(files.Damaged):
        return files.read_record(submission.folder / _SUBMITTED, dict) or {}
    return {}


def record_packages(submission: Submission) -> None:
    """Record this process's packages. Nodes and launches that have the same share one file."""
    found = {"python": platform.python_version(), "packages": _installed()}
    name = f"{_PACKAGES}{_digest(found)}.json"
    with suppress(OSError):
        if name not in files.list_names(submission.folder):
            files.write_json(submission.folder / name, found)


def environments(submission: Submission) -> list[Fields]:
    """Return each set of packages with which a node has run the submission."""
    found: list[Fields] = []
    for name in files.list_names(submission.folder):
        if name.startswith(_PACKAGES):
            with suppress(files.Damaged):
                found.append(files.read_required(submission.folder / name, dict))
    return found


def record_names(submission: Submission) -> list[str]:
    """Return the names of the submission's files that this module has written."""
    return [n for n in files.list_names(submission.folder) if n.startswith((_SUBMITTED, _PACKAGES))]


def hub_revisions(listed: Iterable[FileFacts]) -> dict[str, str]:
    """Return the commit of each repository from whose cache some of these files were frozen."""
    found = (_SNAPSHOT.search(facts.source or "") for facts in listed)
    return {each[1].replace("--", "/"): each[2] for each in found if each}


def first_model(run: Run) -> Fields:
    """Describe the model that the run began with. Its first job hashes the weights."""
    listing = {path: f for path, f in model_of(run).listing.items() if path.parent != run.adapter}
    named = ((str(p.relative_to(run.model)), f) for p, f in listing.items() if is_weights(p))
    weights = {name: facts.hash or facts.tensors for name, facts in named}
    configs = [listing[path] for path in listing if path.name == "config.json"]
    name, revision = next(iter(hub_revisions(configs).items()), (None, None))
    digest = _digest(weights) if weights and all(weights.values()) else None
    return {"name": name, "revision": revision, "weights_hash": digest}


def report(run: Run) -> Fields:
    """Return the field `provenance` of `status --json`."""
    submissions = [
        {"number": each.number, **submitted(each), "environments": environments(each)}
        for each in run.submissions()
    ]
    model = {"path": run.facts.model_source, **first_model(run)}
    return {"id": run.id, "model": model, "submissions": submissions}


def _installed() -> dict[str, str]:
    """Go by the names of the metadata's folders. To read each would cost every node hundreds of
    operations on a shared filesystem."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for found in filter(None, map(_INSTALLED.fullmatch, sorted(os.listdir(folder)))):
                versions.setdefault(re.sub(r"[_.]+", "-", found[1]).lower(), found[2])
    versions.pop("slurmrl", None)  # a job runs the login node's copy, whichever is installed
    return dict(sorted(versions.items()))


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
