"""Bringing a model from Hugging Face's hub, or from a mirror of it, into the hub's cache.

Files are asked for one by one and by name, as transformers does, because a mirror may refuse to
list them. The cache then decides: it must hold what a run needs, whether or not the hub answered.
transformers is not imported here, since the caller may not have hidden torch yet.
"""

import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from ..config.errors import BadInput
from ..config.schema import PIPELINE_INDEX

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.codes"]
TEMPLATES = "additional_chat_templates"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
_SETTINGS = {
    "generation_config.json",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "merges.txt", "bpe.codes", "emoji.json",
    "chat_template.jinja", "chat_template.json",
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
}  # fmt: skip
_VOCABULARIES = {
    "tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model", "tokenizer.model",
    "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model",
}  # fmt: skip
TOKENIZER_FILES = _SETTINGS | _VOCABULARIES
"""With the template, and the settings of generation and of a processor."""
_LIBRARIES = (["diffusers"], ["transformers"])
_DOWNLOADS_AT_ONCE = 8


def fetch_model(name: str, key: str, weights: bool) -> Path:
    """Returns the model's folder in the cache. Errors name the config's `key`.

    Without `weights`, only the config and the tokenizer are needed, and the hub is not asked if
    the cache has them.
    """
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    def cached() -> Path | None:
        config = try_to_load_from_cache(name, "config.json")
        return Path(config).parent if isinstance(config, str) else None

    try:
        folder, failure = cached(), None
    except HFValidationError:
        raise BadInput(f"{key}: {name!r} is neither a folder nor a name on the hub") from None
    if weights or not folder or _missing(folder, weights):
        try:
            _download(name, weights)
        except Exception as error:  # The cache may be enough all the same.
            failure = error
        folder = cached()
    missing = _missing(folder, weights) if folder else "config.json"
    if folder and not missing:
        return folder
    if not failure:
        raise BadInput(f"{key}: {name!r} is on the hub, but without {missing}")
    if not folder:
        raise BadInput(f"{key}: {name!r} is not a folder, nor in the cache, and {_cause(failure)}")
    raise BadInput(f"{key}: the cache of {name!r} lacks {missing}, and {_cause(failure)}")


def fetch_pipeline(name: str, check: Callable[[Path], object]) -> Path:
    """Returns the folder in the cache of the diffusers pipeline that `model.path` names.

    Only the parts in its index are fetched, each in its plain variant. A repository may hold them
    twice more: in half precision, and in single files. `check` may refuse the folder once it has
    all but the weights.
    """
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        try_to_load_from_cache(name, PIPELINE_INDEX)
    except HFValidationError:
        raise BadInput(f"model.path: {name!r} is neither a folder nor a name on the hub") from None
    failure = None
    try:
        _download_pipeline(name, check)
    except BadInput:
        raise
    except Exception as error:  # The cache may be enough all the same.
        failure = error
    cause = _cause(failure, PIPELINE_INDEX) if failure else "so does the hub"
    if not isinstance(index := try_to_load_from_cache(name, PIPELINE_INDEX), str):
        raise BadInput(f"model.path: {name!r} is not a folder, nor in the cache, and {cause}")
    for part in _listed_parts(folder := Path(index).parent):
        if missing := _missing_of_part(folder / part):
            raise BadInput(f"model.path: the cache of {name!r} lacks {missing}, and {cause}")
    check(folder)
    return folder


def fetch_policy(name: str, check: Callable[[Path], object]) -> Path:
    """Returns the folder in the cache of the robot policy that `model.path` names.

    `check` may refuse the folder once it has all but the weights.
    """
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    failure = None
    try:
        try_to_load_from_cache(name, "config.json")
        _download_policy(name, check)
    except HFValidationError:
        raise BadInput(f"model.path: {name!r} is neither a folder nor a name on the hub") from None
    except BadInput:
        raise
    except Exception as error:  # The cache may be enough all the same.
        failure = error
    cause = _cause(failure) if failure else "so does the hub"
    if not isinstance(config := try_to_load_from_cache(name, "config.json"), str):
        raise BadInput(f"model.path: {name!r} is not a folder, nor in the cache, and {cause}")
    if missing := _missing_weights(folder := Path(config).parent):
        raise BadInput(f"model.path: the cache of {name!r} lacks {missing}, and {cause}")
    return folder


def fetch_data_set(name: str, revision: str, key: str, check: Callable[[Path], object]) -> Path:
    """Returns the folder in the cache of a LeRobot data set. `check` may refuse it once it has
    `meta`, which is before the large files. Without the hub, the cache is used as it is."""
    from huggingface_hub import snapshot_download

    def download(*patterns: str) -> Path:
        try:
            folder = snapshot_download(
                name, repo_type="dataset", revision=revision, allow_patterns=[*patterns]
            )
        except Exception as error:
            cause = _cause(error).replace("model", "data set")
            raise BadInput(f"{key}: {name!r} is no folder, nor in the cache, and {cause}") from None
        return Path(folder)

    check(download("meta/*"))
    return download("meta/*", "data/*", "videos/*")


def is_adapter_on_hub(name: str, settings: str) -> bool:
    """Whether a repository has the file of an adapter's `settings`. The cache is asked first."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    with suppress(Exception):  # Fetching it as a model will then say what is wrong.
        for file in (settings, "config.json"):
            if isinstance(try_to_load_from_cache(name, file), str):
                return file == settings
        get_hf_file_metadata(hf_hub_url(name, settings), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return True
    return False


def fetch_adapter(
    name: str, key: str, settings: str, weights: str, others: Iterable[str] = TOKENIZER_FILES
) -> Path:
    """Returns the folder in the cache that has an adapter's two files, and any of the `others`."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    failure = None
    try:
        try_to_load_from_cache(name, settings)
        folder = _download_first(name, settings)
        _download_all(name, folder, others)
        _download_all(name, folder, [weights])  # last, so that a download that broke off shows
    except HFValidationError:
        raise BadInput(f"{key}: {name!r} is neither a folder nor a name on the hub") from None
    except Exception as error:  # The cache may be enough all the same.
        failure = error
    if isinstance(found := try_to_load_from_cache(name, weights), str):
        return Path(found).parent
    if not failure:
        raise BadInput(f"{key}: {name!r} is on the hub, but without {weights}")
    cause = _cause(failure, settings)
    raise BadInput(f"{key}: {name!r} is not a folder, nor in the cache, and {cause}")


def weight_names(folder: Path) -> list[str]:
    """The files that should hold the weights. There are none if the index is absent or damaged."""
    unusable = FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError
    for name in (_WEIGHTS, DIFFUSERS_WEIGHTS):
        if (folder / name).exists():
            return [name]
        with suppress(
            *unusable, ValueError, LookupError, TypeError, AttributeError, RecursionError
        ):
            index = json.loads((folder / f"{name}.index.json").read_bytes())
            return sorted(set(index["weight_map"].values()))
    return []


def _missing(folder: Path, weights: bool) -> str | None:
    """The first thing that a run needs and the folder lacks, in words."""
    # Given no vocabulary, transformers may make an empty tokenizer. One of bytes needs none.
    reads_text = b"ForObjectDetection" not in (folder / "config.json").read_bytes()
    if reads_text and not any((folder / file).exists() for file in _VOCABULARIES):
        settings = folder / "tokenizer_config.json"
        if not (settings.exists() and b"ByT5Tokenizer" in settings.read_bytes()):
            return "a tokenizer"
    return _missing_weights(folder) if weights else None


def _missing_weights(folder: Path) -> str | None:
    if not (shards := weight_names(folder)):
        return "weights in safetensors"
    return next((shard for shard in shards if not (folder / shard).exists()), None)


def _download(name: str, weights: bool) -> None:
    """What `_missing` looks for comes last, so that it notices a download that broke off."""
    folder = _download_first(name, "config.json")
    download = partial(_download_all, name, folder)
    download((_SETTINGS | _listed_small_files(name)) - _VOCABULARIES)
    download(_VOCABULARIES)
    if weights:
        _download_weights(name, folder)


def _download_weights(name: str, folder: Path) -> None:
    _download_all(name, folder, [_WEIGHTS])
    if not weight_names(folder):
        _download_all(name, folder, [_INDEX])
    _download_all(name, folder, weight_names(folder))


def _download_policy(name: str, check: Callable[[Path], object]) -> None:
    """Its processors name the files of their statistics."""
    folder = _download_first(name, "config.json")
    processors = [f"policy_{each}processor.json" for each in ("pre", "post")]
    _download_all(name, folder, [*processors, *_listed_small_files(name)])
    texts = [(folder / file).read_text("utf-8") for file in processors if (folder / file).exists()]
    _download_all(name, folder, re.findall(r'"state_file": *"([\w.]+)"', "".join(texts)))
    _download_all(name, folder, [f"tokenizer/{file}" for file in TOKENIZER_FILES])
    check(folder)
    _download_weights(name, folder)


def _download_pipeline(name: str, check: Callable[[Path], object]) -> None:
    folder = _download_first(name, PIPELINE_INDEX)
    parts = _listed_parts(folder)

    def download(files_of: Callable[[str], Iterable[str]]) -> None:
        _download_all(name, folder, [f"{part}/{file}" for part in parts for file in files_of(part)])

    def is_network(part: str) -> bool:
        return (folder / part / "config.json").exists()

    def lacks_weights(part: str) -> bool:
        return is_network(part) and not weight_names(folder / part)

    download(lambda part: ["config.json", "scheduler_config.json"])
    download(lambda part: () if is_network(part) else _SETTINGS)
    download(lambda part: _VOCABULARIES if part.startswith("tokenizer") else ())
    check(folder)
    whole = _WEIGHTS, DIFFUSERS_WEIGHTS
    download(lambda part: whole if lacks_weights(part) else ())
    download(lambda part: [f"{file}.index.json" for file in whole] if lacks_weights(part) else ())
    download(lambda part: weight_names(folder / part))


def _listed_parts(folder: Path) -> list[str]:
    """Those of a pipeline's index that come from a library of Hugging Face."""
    try:
        listed = json.loads((folder / PIPELINE_INDEX).read_bytes()).items()
    except (ValueError, AttributeError, RecursionError) as error:
        raise BadInput(f"model.path: {folder / PIPELINE_INDEX} cannot be read: {error}") from None
    return [
        part
        for part, entry in listed
        if part.isidentifier() and isinstance(entry, list) and entry[:1] in _LIBRARIES
    ]


def _missing_of_part(part: Path) -> str | None:
    if part.name.startswith("tokenizer"):
        has_words = any((part / file).exists() for file in _VOCABULARIES)
        return None if has_words else f"the vocabulary of {part.name}"
    if not (part / "config.json").exists():
        return None if part.is_dir() and any(part.iterdir()) else part.name
    if not (shards := weight_names(part)):
        return f"the weights of {part.name} in safetensors"
    return next((f"{part.name}/{each}" for each in shards if not (part / each).exists()), None)


def _download_first(name: str, file: str) -> Path:
    """Returns the folder of the newest revision."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # One request tells whether the hub answers. A download would retry, and again for each file.
    get_hf_file_metadata(hf_hub_url(name, file), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return Path(hf_hub_download(name, file)).parent


def _download_all(name: str, folder: Path, files: Iterable[str]) -> None:
    wanted = sorted(file for file in files if not (folder / file).exists())
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(partial(_download_if_served, name), wanted))


def _download_if_served(name: str, file: str) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        hf_hub_download(name, file)
    except RemoteEntryNotFoundError:
        pass
    except LocalEntryNotFoundError as error:
        # Mirrors leave out the hub's header for an absent file, and those on object stores say 403.
        if _status(error.__cause__) not in (403, 404):
            raise


def _listed_small_files(name: str) -> set[str]:
    """Only a listing tells the names of additional chat templates and of unusual files."""
    from huggingface_hub import list_repo_files

    try:
        listed = list_repo_files(name)
    except Exception:  # Mirrors refuse in many ways, and transformers goes on as well.
        return set()
    return {
        file
        for file in listed
        if file.rpartition("/")[0] in ("", TEMPLATES)
        and any(fnmatch(file, pattern) for pattern in SMALL_FILES)
    }


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cause(error: BaseException, first: str = "config.json") -> str:
    """Why the hub gave no more, as the end of a sentence."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # Its own text is always the same.
        error = error.__cause__ or error
    hub = f"the hub at {constants.ENDPOINT}"
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids a download"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated. Accept its terms on the hub, then {log_in}."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        advice = " If it is a diffusers pipeline, set model.kind=diffusion."
        return f"{hub} has no {first} for it.{advice if first == 'config.json' else ''}"
    if isinstance(error, errors.RepositoryNotFoundError) or _status(error) in (401, 403, 404):
        return f"{hub} has no such model. If it is private, {log_in}."
    text = " ".join(str(error).split())[:300]
    return f"the download from {hub} failed: {type(error).__name__}: {text}"
