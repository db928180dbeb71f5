"""From a YAML file and `key=value` overrides to a validated Config, and back to YAML."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, is_dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from omegaconf import OmegaConf
from omegaconf import errors as omega

from .checks.values import validate
from .errors import BadInput, suggest
from .limits import DEPTH, TOO_DEEP, check_interpolations
from .presets import drop_derived, with_defaults
from .profiles import SECTIONS, is_own_profile
from .references import is_hub_name, other_models, user_file, user_functions
from .schema import Config, ExtraLoss, Reward, Source, Teacher
from .yaml_text import NULLS, Unquoted, dump_yaml, parse_yaml, read_yaml, typed

_INTERPOLATION_HINT = (
    "${...} refers to another key. Write ${oc.env:NAME} for a variable of your shell, "
    "or \\${...} for the text itself."
)
_STARTED = datetime.now()  # once, so that a sweep's runs share a folder
_LISTS = ("rewards", "data.train", "data.eval", "algorithm.extra_losses", "distill.teachers")
_BY_PATH = (list[Source], list[Teacher])
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def load_config(path: Path, overrides: Sequence[str] = (), profiles: Sequence[Path] = ()) -> Config:
    """For a new run. Paths in a file are relative to it, and those in overrides to the shell."""
    content = _read_config(path)
    drop_derived(content)
    return _load(path, content, overrides, profiles)


def load_saved(path: Path, overrides: Sequence[str] = ()) -> Config:
    """A run's own config, with the defaults that it began with."""
    content = _read_config(path)
    environment = content.get("environment") or {}
    if any(map(environment.get, ("fn", "tools", "agent", "command"))):
        environment.setdefault("secrets", ["*"])  # in format 1, episodes got every variable
    return _load(path, content, overrides, ())


def _read_config(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_yaml(path), dict):
        raise BadInput(f"{path} must hold keys and values, such as `model: {{path: ...}}`")
    return content


def _load(
    path: Path, content: dict[str, Any], overrides: Sequence[str], profiles: Sequence[Path]
) -> Config:
    builder = _Builder(profiles)
    builder.merge({"name": escape(path.stem)} | content, path)
    config = builder.finish(overrides)
    name = config.name or path.stem
    config = replace(config, name=name, run_dir=config.run_dir or str(_new_run_dir(name)))
    validate(config)
    return config


def load_site(overrides: Sequence[str], profiles: Sequence[Path]) -> Config:
    """For a command that has a cluster, but no run."""
    builder = _Builder(profiles)
    builder.merge({"model": {"path": "none"}, "data": {"train": "-"}, "rewards": ["exact"]}, Path())
    validate(config := builder.finish(overrides))
    return config


def literal_override(key: str, text: str) -> str:
    """An override whose value is this very text, with no interpolation."""
    return f"{key}={escape(text)}"


def dump_config(config: Config) -> str:
    """YAML that `load_saved` reads back to the same values."""
    return dump_yaml(escape(asdict(config)))


def flatten(config: Config) -> dict[str, Any]:
    """Each value under the dotted key that would override it."""
    return dict(_leaves(asdict(config) | {"derived": {}}, ""))


def all_keys() -> list[str]:
    entries = [[Reward()], [Source()], [Source()], [ExtraLoss()], [Teacher()]]
    config = Config().with_values(dict(zip(_LISTS, entries, strict=True)))
    free = ["data.chat_template_args", "data.image_args", "trainer.lr_scales"]
    free += ["environment.args", "environment.python", *(f"{k}.0.args" for k in _LISTS[:3])]
    return [*_LISTS, *flatten(config), *free]


class _Builder:
    """Assigns values one at a time, so that each error can name its key."""

    def __init__(self, profiles: Sequence[Path]) -> None:
        self.root = OmegaConf.structured(Config)
        self.base = Path.cwd()
        self.base_of: dict[str, Path] = {}
        self.adds = True
        """A file's set-up lines and mounts add to a profile's. An override replaces them."""
        self.has_sites_server = False
        """Whether `tracking.uri` is one that the user did not choose."""
        for profile in profiles:
            self.merge_profile(profile)

    def merge(self, content: dict[str, Any], path: Path) -> None:
        self.base = Path(os.path.abspath(path)).parent
        self.assign_section(self.root, Config, content, "")
        trainer = content.get("trainer") or {}
        if trainer.get("steps") and trainer.get("epochs"):
            raise BadInput(f"{path} gives both trainer.steps and trainer.epochs. Keep one.")

    def merge_profile(self, path: Path) -> None:
        content = read_yaml(path) or {}
        try:
            if not isinstance(content, dict):
                raise BadInput("it must hold keys and values, such as `cluster: {account: lab}`")
            self.merge(content, path)
            for name in content.keys() - set(SECTIONS):
                raise BadInput(f"{name} belongs in a config. A profile has {', '.join(SECTIONS)}.")
            if not is_own_profile(path):
                self.has_sites_server = "tracking.uri" in self.base_of
                if self.root.tracking.send_samples:
                    raise BadInput("tracking.send_samples belongs in a config or your own profile")
        except BadInput as error:
            raise BadInput(f"the profile {path}: {error}") from None

    def assign_section(self, node: Any, section: type, values: dict[str, Any], key: str) -> None:
        for name, value in values.items():
            self.assign(node, name, _hint_of(section, name, key), value, _join(key, name))

    def assign(self, node: Any, name: str | int, hint: Any, value: Any, key: str) -> None:
        OmegaConf.set_readonly(node, False)
        if not _is_container(hint):
            self.assign_scalar(node, name, hint, value, key)
        elif hint in _BY_PATH:
            items = value if isinstance(value, list) else [] if value is None else [value]
            self.assign_entries(node, name, get_args(hint)[0], "path", items, key)
        elif hint in (list[int], list[float], list[str]):
            items = value if isinstance(value, list) else [] if value is None else [value]
            adds = items and self.adds and hint == list[str]
            kept = cast(list, OmegaConf.to_container(node[name])) if adds else []
            node[name] = [*kept, *[get_args(hint)[0]()] * len(items)]
            for index, item in enumerate(items, len(kept)):
                self.assign(node[name], index, get_args(hint)[0], item, _join(key, index))
        elif get_origin(hint) is list:
            if not isinstance(value, list):
                raise BadInput(f"{key} must be a list, such as [{{fn: math}}]")
            self.assign_entries(node, name, get_args(hint)[0], "fn", value, key)
        elif isinstance(value, dict):
            self.assign_section(node[name], hint, value, key)
        elif value is not None:
            example = next(iter(get_type_hints(hint))) if is_dataclass(hint) else "NAME"
            raise BadInput(f"{key} takes keys, such as {{{example}: ...}}, not {value!r}")

    def assign_entries(
        self, node: Any, name: str | int, kind: type, first: str, items: list[Any], key: str
    ) -> None:
        node[name] = [kind() for _ in items]
        for index, item in enumerate(items):
            entry = {first: item} if isinstance(item, str) else item
            self.assign(node[name], index, kind, entry, _join(key, index))

    def assign_scalar(self, node: Any, name: str | int, hint: Any, value: Any, key: str) -> None:
        wrong = BadInput(f"{key} must be {_describe(hint)}, not {_show(value)}")
        if isinstance(value, list | dict) and hint is not Any:
            raise wrong
        if key == "trainer.steps" and not self.adds:
            node.epochs = None  # an override beats the file
        if value is None and key.startswith("cluster.env.") and name in node.keys():  # noqa: SIM118
            del node[name]  # a profile's variable
            return
        try:
            if hint is Any:
                node[name] = typed(value)
            elif key.startswith("trainer.lr_scales."):  # a pattern's dots are no path
                node[name] = value and str(value)
            else:
                OmegaConf.update(node, str(name), value and str(value))
        except (omega.GrammarParseError, RecursionError):
            raise BadInput(f"{key}: cannot read {value!r}. {_INTERPOLATION_HINT}") from None
        except omega.ValidationError:
            raise wrong from None
        self.base_of[key] = self.base
        if key == "tracking.uri":
            self.has_sites_server = False

    def override(self, override: str) -> None:
        key, equals, text = override.partition("=")
        if not equals:
            raise BadInput(f"{override!r} is not an override: write key=value")
        section: Any = self.root
        hint: Any = Config
        parents = ""
        parts = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
        if len(parts) > DEPTH:
            raise BadInput(f"{key}: {TOO_DEEP}")
        for depth, part in enumerate(parts, 1):
            name: str | int = part
            if not _is_container(hint):
                raise BadInput(f"unknown key {key!r}: {parents} has no keys")
            if hint in _BY_PATH and len(section) == 1 and not part.isdecimal():
                section, hint, parents = section[0], get_args(hint)[0], _join(parents, 0)
            if get_origin(hint) is list:
                if not part.isdecimal() or int(part) >= len(section):
                    raise BadInput(f"unknown key {key!r}: {parents} has {len(section)} entries")
                name, hint = int(part), get_args(hint)[0]
            else:
                hint = _hint_of(hint, part, parents)
            node, parents = section, _join(parents, name)
            OmegaConf.set_readonly(node, False)
            if hint is Any and depth < len(parts):
                hint = _open_untyped(node, name)
            section = node[name] if _is_container(hint) else None
        is_yaml = text[:1] in ("[", "{") if hint in (Any, *_BY_PATH) else _is_container(hint)
        value = parse_yaml(text, key) if is_yaml else _scalar(text)
        self.assign(node, name, hint, value, parents)

    def finish(self, overrides: Sequence[str]) -> Config:
        self.base, self.adds = Path.cwd(), False
        for override in overrides:
            self.override(override)
        check_interpolations(dict(_leaves(OmegaConf.to_container(self.root), "")))
        try:
            config = cast(Config, OmegaConf.to_object(self.root))
        except omega.MissingMandatoryValue as error:
            raise BadInput(f"{error.full_key} is required") from None
        except omega.OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise BadInput(f"{error.full_key}: {cause}. {_INTERPOLATION_HINT}") from None

        if self.has_sites_server and config.tracking.send_samples is None:
            config = config.with_values({"tracking.send_samples": False})
        config = with_defaults(config, set(self.base_of))
        return config.with_values(dict(self.absolute_paths(config)))

    def absolute_paths(self, config: Config) -> Iterator[tuple[str, str]]:
        for key, reference in user_functions(config).items():
            yield key, self.function(key, reference)
        for key, path in (other_models(config) | {"model.path": config.model.path}).items():
            yield key, self.model(key, path)
        for index, word in enumerate(config.environment.command):
            path = self.absolute(key := f"environment.command.{index}", word)
            if re.search(r"[./]", word) and os.path.isfile(path):
                yield key, path
        for split, sources in (("train", config.data.train), ("eval", config.data.eval)):
            for index, source in enumerate(sources):
                key = f"data.{split}.{index}.path"
                if source.path and not is_hub_name(source.path, self.base_of[key]):
                    yield key, self.absolute(key, source.path)
        if config.run_dir:
            yield "run_dir", self.absolute("run_dir", config.run_dir)
        cluster, container = config.cluster, config.cluster.container
        if cluster.template:
            yield "cluster.template", self.absolute("cluster.template", cluster.template)
        if container.image and not re.match(r"\w[\w-]*://|\w[\w.:@-]*#", container.image):
            key = "cluster.container.image"
            yield key, self.absolute(key, container.image)
        for index, mount in enumerate(container.mounts):
            yield f"cluster.container.mounts.{index}", self.mount(index, mount)

    def model(self, key: str, path: str) -> str:
        folder = self.absolute(key, path)
        return folder if os.path.exists(folder) or path.startswith((".", "~")) else path

    def mount(self, index: int, text: str) -> str:
        source, *rest = text.split(":")
        source = source and self.absolute(f"cluster.container.mounts.{index}", source)
        return ":".join([source, *([source, *rest] if rest in ([], ["ro"], ["rw"]) else rest)])

    def absolute(self, key: str, path: str) -> str:
        return os.path.abspath(self.base_of[key] / os.path.expanduser(path))

    def function(self, key: str, reference: str) -> str:
        file = user_file(reference)
        return self.absolute(key, file) + reference.removeprefix(file) if file else reference


def _hint_of(section: Any, name: str, parents: str) -> Any:
    if get_origin(section) is dict:
        return get_args(section)[1]
    hints = get_type_hints(section)
    if name in hints:
        return hints[name]
    elsewhere = [k for k in all_keys() if "." in k and name in (k, k.rpartition(".")[2])]
    elsewhere = [key for key in elsewhere if ".0." not in key] or elsewhere
    if name in elsewhere:
        advice = f"In a file, nest it: {name.replace('.', ': {')}: ...}}"
    elif elsewhere:
        advice = f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    else:
        advice = suggest(name, hints)
    raise BadInput(f"unknown key {_join(parents, name)!r}. {advice}")


def _open_untyped(node: Any, name: str | int) -> Any:
    """The hint for an untyped value that an override reaches into. A missing one is made."""
    raw: Any = OmegaConf.to_container(node)
    value = raw.get(name) if isinstance(raw, dict) else raw[name]
    if value is None:
        node[name] = value = {}
    if isinstance(value, dict):
        return dict[str, Any]
    return list[Any] if isinstance(value, list) else Any


def _is_container(hint: Any) -> bool:
    return is_dataclass(hint) or get_origin(hint) in (list, dict)


def _describe(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return f"one of {', '.join(get_args(hint))}"
    return "a value" if hint is Any else _TYPE_NAMES.get(hint) or _describe(get_args(hint)[0])


def _show(value: Any) -> str:
    return "empty" if value is None else repr(value)


def _scalar(text: str) -> str | None:
    """An override's value is taken as typed, less one pair of quotes around all of it."""
    quoted = re.fullmatch(r"""'([^']*)'|"([^"]*)\"""", text)
    return text[1:-1] if quoted else None if text in NULLS else Unquoted(text)


def _join(parents: str, name: str | int) -> str:
    return f"{parents}.{name}" if parents else str(name)


def _new_run_dir(name: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", name) + f"-{_STARTED:%Y%m%d-%H%M%S}"
    folder, copy = Path.cwd() / "runs" / stem, 1
    while folder.exists():
        copy += 1
        folder = folder.with_name(f"{stem}-{copy}")
    return folder


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or key in _LISTS:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, _join(key, name))
    else:
        yield key, value


def escape(value: Any) -> Any:
    """So that OmegaConf takes `${...}` for text."""
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
