"""Manifests of the plain files that a run needs: its model, data, code, configs and export.

Each is a JSON file in the run's `manifests/`. It proves the files whole, and says where a lost one
can be had again. Weights and checkpoints carry their own manifests.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import files
from .copies import awaits_copy, copy_all_or_none, has_spare, put_back, secure_link
from .file_facts import QUICK, SIZES, FileFacts, Listing, damage_of, for_each, stat_or_none

log = logging.getLogger("slurmrl")


class Inventory:
    """The manifest of one folder of a run. Without one, as in format 1, `guess` stands in."""

    def __init__(self, root: Path, folder: Path, guess: Callable[[], Listing] = dict) -> None:
        self.root, self.folder, self._guess = root, folder, guess
        self.path = root / "manifests" / f"{'-'.join(folder.relative_to(root).parts)}.json"

    def record(self, listing: Listing) -> None:
        fields = {
            str(path.relative_to(self.folder)): {
                name: value for name, value in vars(facts).items() if value is not None
            }
            for path, facts in sorted(listing.items())
        }
        files.create_folder(self.path.parent)
        files.write_json(self.path, {"entries": fields})

    def read(self) -> Listing:
        """Raises `Damaged` if the manifest is missing or damaged."""

        def build(entries: dict[str, dict[str, Any]]) -> Listing:
            return {self.folder / name: FileFacts(**facts) for name, facts in entries.items()}

        return files.read_required(self.path, build)

    @cached_property
    def listing(self) -> Listing:
        try:
            return self.read()
        except files.Damaged:
            return self._guess()

    def find_damage(self, depth: float = QUICK) -> dict[Path, str]:
        """A sentence for each file that is not as it was. An I/O error is raised instead."""
        sizes = {path: facts.size or 0 for path, facts in self.listing.items()}
        found = for_each(lambda path: damage_of(path, self.listing[path], depth), sizes)
        return {path: f"{path} {damage}" for path, damage in found.items() if damage}

    def require(self, unless: Callable[[Path], bool] = lambda path: False) -> None:
        """Raise `Damaged` unless a quick check passes, but for the files that `unless` names."""
        if damage := [text for path, text in self.find_damage().items() if not unless(path)]:
            raise refusal(self.root, damage)

    def secure(self, tick: Callable[[], None] = lambda: None) -> None:
        """Hash the files that were linked unread, and copy those that need it.

        This is left to a job, since a model may have hundreds of GB. It is done once, and again
        only for a file that has been touched. `tick` is called for each block, from any thread.
        """
        linked = {path: facts for path, facts in self.listing.items() if facts.sample}
        before = {path: files.retried(os.stat, path) for path in linked}
        sizes = {path: status.st_size for path, status in before.items()}
        shared = [path for path in linked if awaits_copy(linked[path], before[path])]
        with copy_all_or_none({path: sizes[path] for path in shared}, tick) as copies:
            if shared and not copies:
                log.warning("%s stays a link to its source, for lack of room", self.folder)
                linked |= {path: replace(linked[path], needs_copy=None) for path in shared}

            def secure(path: Path) -> FileFacts:
                return secure_link(path, linked[path], before[path], copies.get(path), tick)

            try:
                secured = for_each(secure, sizes)
            except files.Damaged as error:
                raise refusal(self.root, [str(error)]) from None
        if (listing := self.listing | secured) != self.listing:
            self.record(listing)
            self.listing = listing

    def broken_links(self) -> list[str]:
        """What was too large or too secret to freeze is linked, and its original may go."""
        links = {path: facts.symlink for path, facts in self.listing.items() if facts.symlink}
        lost = {path: to for path, to in links.items() if not os.path.exists(to)}
        return [f"{path} leads to {to}, which is missing" for path, to in lost.items()]

    def is_lost(self, path: Path) -> bool:
        """Whether the file holds nothing that restoring it would destroy, such as an edit."""
        facts = self.listing[path]
        if facts.text or facts.symlink or facts.may_change:
            return bool(damage_of(path, facts, SIZES))
        status = stat_or_none(path)
        return status is None or (status.st_size == 0 and bool(facts.size))

    def can_restore(self, path: Path, depth: float) -> bool:
        return has_spare(self.listing[path], depth)

    def restore(self, made_again: Path | None = None) -> list[Path]:
        """Put back each lost file whose source, or namesake in `made_again`, has the same hash.

        Returns those that it has put back.
        """

        def restore_one(path: Path) -> None:
            facts = self.listing[path]
            if made_again:
                facts = replace(facts, source=str(made_again / path.name))
            if has_spare(facts, QUICK):
                put_back(path, facts)

        lost = {path: f.size or 0 for path, f in self.listing.items() if self.is_lost(path)}
        return [path for path in for_each(restore_one, lost) if not self.is_lost(path)]


def refusal(root: Path, damage: list[str]) -> files.Damaged:
    """The error for a job that cannot do without these damaged files."""
    advice = f"`dispatch_job verify {root} --quick` says what can still be done."
    return files.Damaged("\n".join([*damage[:10], advice]))
