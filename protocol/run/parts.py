"""The parts of a run that have an `Inventory`, and what each must hold where it has no manifest."""

from contextlib import suppress
from pathlib import Path

from .. import files
from .directory import Run
from .file_facts import SIZES, FileFacts, Listing
from .inventory import Inventory
from .submission import Submission

STATISTICS = "policy_p*processor*.safetensors"
_INDEX = "model.safetensors.index.json"
_INDEX_BYTES_PER_ROW = 16


def is_weights(path: Path) -> bool:
    """Whether a file of a model holds or lists its tensors. A robot policy's statistics do not."""
    has_tensors = path.name.endswith((".safetensors", ".safetensors.index.json"))
    return has_tensors and not path.match(STATISTICS)


def model_of(run: Run, going_by_export: bool = False) -> Inventory:
    """Users add files to an export, so what it suggests is worth a report, but never a refusal."""
    like = run.export if going_by_export else run.model
    return Inventory(run.root, run.model, lambda: _guess_model(run.model, like))


def export_of(run: Run) -> Inventory:
    def guess() -> Listing:
        if not run.first_config().exports_adapter:
            return _guess_model(run.export, like=run.model)
        return _named(run.export, "adapter_config.json", "adapter_model.safetensors")

    return Inventory(run.root, run.export, guess)


def export_losses(run: Run) -> list[str]:
    """What the export has lost, going by sizes. A setting that the user has edited is no loss."""
    export = export_of(run)
    damage = sorted(export.find_damage(SIZES).items())
    return [text for path, text in damage if is_weights(path) or export.is_lost(path)]


def data_of(run: Run) -> Inventory:
    def guess() -> Listing:
        sizes = {f"{split}.index": _INDEX_BYTES_PER_ROW * n for split, n in run.facts.rows.items()}
        indices = {run.data / name: FileFacts(size) for name, size in sizes.items()}
        return _named(run.data, "rows.jsonl", "summary.json") | indices

    return Inventory(run.root, run.data, guess)


def code_of(run: Run, submission: Submission) -> list[Inventory]:
    """The frozen code and models that a submission uses, which an earlier one may have frozen."""
    copies = [Path(copy) for copy in submission.origin.code.values()]

    def guess() -> Listing:
        return {run.root / copy: FileFacts() for copy in copies}

    folders = {run.root.joinpath(*copy.parts[:2]) for copy in copies if copy.parts[0] == "code"}
    return [Inventory(run.root, folder, guess) for folder in sorted(folders)]


def records_of(run: Run) -> list[Inventory]:
    """Each submission's config and origin, also where its folder is lost."""
    names = (Path(name).stem.partition("-") for name in files.list_names(run.root / "manifests"))
    numbers = sorted(int(number) for kind, _, number in names if kind == "submissions")
    return [Inventory(run.root, run.submission(number).folder) for number in numbers]


def inputs_of(run: Run, submission: Submission) -> list[Inventory]:
    """All that a submission's trainer and workers load, apart from a checkpoint."""
    return [model_of(run), data_of(run.as_of(submission)), *code_of(run, submission)]


def _guess_model(folder: Path, like: Path) -> Listing:
    """The files that are there, those that they call for, and the tokenizer's that `like` has."""
    names = {*files.list_names(folder), "config.json"}
    names |= {name for name in files.list_names(like) if name.startswith(("token", "chat_"))}
    if not any("-of-" in name or name == _INDEX for name in names):
        return _named(folder, *names, "model.safetensors")
    if "model.safetensors" not in names:
        with suppress(files.Damaged):  # the check of the index itself reports it
            names |= files.read_required(
                folder / _INDEX, lambda weight_map, **_: {*weight_map.values()}
            )
        names.add(_INDEX)
    return _named(folder, *names)


def _named(folder: Path, *names: str) -> Listing:
    return {folder / name: FileFacts() for name in sorted(names)}
