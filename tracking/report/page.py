"""Puts the page together: its code, a summary of the runs, their samples, and then the images."""

import base64
import hashlib
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from ...config.schema import Config
from ...config.secrets import hide, known_secrets
from ...protocol.files import Damaged
from ...protocol.run.directory import Run
from .. import history
from ..comparison.evaluations import evaluates_as_now
from ..log import Record
from .curves import Curve, curves_of, drawable
from .findings import Finding, find_trouble
from .gallery import Gallery
from .groups import LoggedGroups, shares
from .output import private_file
from .packing import packed, to_json
from .thumbnails import fitting, thumbnails
from .timeline import timeline

MOST_SAMPLE_BYTES = 256 << 20
"""Of all runs' samples together, as JSON before compression."""
_SCRIPTS = (
    "basics.js",
    "curves.js",
    "overview.js",
    "groups.js",
    "gallery.js",
    "search.js",
    "main.js",
)
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class ReportedRun:
    """A run, with what its directory alone cannot tell."""

    run: Run
    config: Config
    state: str
    error: str | None


@dataclass(frozen=True)
class WrittenReport:
    """What went into a report. A run's name is its path below the folder that holds all runs."""

    path: Path
    size: int
    findings: dict[str, list[Finding]]
    logged_samples: int
    shown_samples: int


def write_report(reported: Sequence[ReportedRun], path: Path) -> WrittenReport:
    runs = [each.run for each in reported]
    known = {secret for each in reported for secret in known_secrets(each.config)}
    secrets = sorted(known, key=len, reverse=True)
    common = os.path.commonpath([run.root.parent for run in runs])
    with private_file(path, runs) as file, tempfile.TemporaryFile(dir=path.parent) as spool:
        summaries = [_summary(each, os.path.relpath(each.run.root, common)) for each in reported]
        logs = [LoggedGroups(r, s["step"], secrets) for r, s in zip(runs, summaries, strict=True)]
        room = shares([sum(log.sizes) for log in logs], MOST_SAMPLE_BYTES)
        images = []
        for number, log in enumerate(logs):
            log.pack(f"samples-{number}", room[number], spool)
            summaries[number]["samples"] = _about_samples(log)
            gallery = fitting(_gallery(run := runs[number]), run.images, len(runs))
            summaries[number]["gallery"] = gallery._asdict()
            images.append([run.images / n for n in (*gallery.images(), *reversed(log.images))])
        whole = {"runs": summaries, "written": time.time(), "most_bytes": MOST_SAMPLE_BYTES}
        file.write(_frame() + packed("summary", to_json(whole, secrets)))
        # The newest come first, so that the page can show them while the rest is still loading.
        for start, size in (chunk["place"] for log in logs for chunk in reversed(log.chunks)):
            spool.seek(start)
            file.write(spool.read(size))
        file.writelines(thumbnails(images))
        size = file.tell()
    findings = {hide(each["name"], secrets): each["findings"] for each in summaries}
    logged, shown = sum(log.logged for log in logs), sum(log.shown for log in logs)
    return WrittenReport(path, size, findings, logged, shown)


def _summary(reported: ReportedRun, name: str) -> Record:
    run, config = reported.run, reported.config
    rows = history.metrics(run)
    curves = curves_of(rows)
    return {
        "name": name,
        "state": reported.state,
        "error": reported.error,
        "method": config.algorithm.name,
        "is_offline": config.algorithm.is_offline,
        "model": Path(run.facts.model_source).name,
        "step": rows[-1]["step"] if rows else 0,
        "steps": config.trainer.steps,
        "curves": [drawable(metric, curve) for metric, curve in curves.items()],
        "findings": find_trouble(curves | _comparable_evaluations(run)),
        "warnings": list(dict.fromkeys(history.warnings(run)))[-_MOST_WARNINGS:],
        **timeline(run, rows),
    }


def _comparable_evaluations(run: Run) -> dict[str, Curve]:
    """A resume that changed the evaluation moves its curves, whatever the model has learnt."""
    is_comparable, records = evaluates_as_now(run), history.surviving(run, "metrics")
    evaluations = [each for each in records if each.keys() & {"eval_reward", "eval_loss"}]
    curves = curves_of([each for each in evaluations if is_comparable(each.get("attempt", 0))])
    return {name: sorted(curves.get(name, [])) for name in ("eval_reward", "eval_loss")}


def _gallery(run: Run) -> Gallery:
    """The curves of a run that has lost its data are still worth a report."""
    try:
        return Gallery.read(run)
    except (Damaged, FileNotFoundError):
        return Gallery([], [])


def _about_samples(log: LoggedGroups) -> Record:
    counts = {"logged": log.logged, "shown": log.shown, "damage": log.damage}
    return counts | {"chunks": log.chunks, "data_sets": sorted(log.data_sets)}


def _frame() -> bytes:
    """The page without data. Its policy allows this very script and style, and nothing else."""

    def read(name: str) -> str:
        return Path(__file__).with_name(name).read_text("utf-8")

    def digest(text: str) -> str:
        return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

    script, style = "\n".join(['"use strict";', *map(read, _SCRIPTS)]), read("page.css")
    digests = {"script_digest": digest(script), "style_digest": digest(style)}
    return Template(read("page.html")).substitute(digests, script=script, style=style).encode()
