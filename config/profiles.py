"""Finding the site's and the user's profile."""

import os
from pathlib import Path

from .errors import BadInput, suggest

SECTIONS = ("cluster", "tracking")
_SITE = Path("/etc/slurmrl/profile.yaml")


def user_profile(name: str = "profile") -> Path:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(home, "slurmrl", f"{name}.yaml")


def is_own_profile(path: Path) -> bool:
    """Any other may be the site's, as when a module sets SLURMRL_PROFILE."""
    return path.resolve().parent == user_profile().parent.resolve()


def find_profiles(choice: str | None) -> list[Path]:
    """The lowest first. `choice` is a name, a file or `none`, and replaces the user's usual one."""
    source, choice = ("--profile", choice) if choice else ("SLURMRL_PROFILE", None)
    choice = choice or os.environ.get("SLURMRL_PROFILE")
    if choice == "none":
        return []
    site = [_SITE] * os.path.exists(_SITE)
    if not choice:
        return site + [user_profile()] * os.path.exists(user_profile())
    is_file = "/" in choice or choice.endswith((".yaml", ".yml"))
    path = Path(os.path.expanduser(choice)) if is_file else user_profile(choice)
    if not path.exists():
        names = ["none", *sorted(each.stem for each in user_profile().parent.glob("*.yaml"))]
        raise BadInput(
            f"{source}: there is no file {path}. {suggest(choice, names) * (not is_file)}"
        )
    return [*site, path]
