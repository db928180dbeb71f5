"""Finding the site's and the user's profiles: files of defaults for `cluster` and `tracking`."""

import os
from pathlib import Path

from .errors import BadInput, suggest

SECTIONS = ("cluster", "tracking")
_SITE = Path("/etc/slurmrl/profile.yaml")


def user_profile(name: str = "profile") -> Path:
    """Where the user's profile of that name is, whether or not it exists."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(home, "slurmrl", f"{name}.yaml")


def is_own_profile(path: Path) -> bool:
    """Whether it is in the user's folder. Any other may be the site's, set by a module."""
    return path.resolve().parent == user_profile().parent.resolve()


def find_profiles(choice: str | None) -> list[Path]:
    """The profiles that apply, the weakest first.

    `choice` is a name, a file or `none`, and replaces the user's usual profile.
    """
    source = "--profile" if choice else "SLURMRL_PROFILE"
    choice = choice or os.environ.get("SLURMRL_PROFILE")
    if choice == "none":
        return []
    site = [_SITE] if os.path.exists(_SITE) else []
    if not choice:
        return [*site, user_profile()] if os.path.exists(user_profile()) else site
    is_file = "/" in choice or choice.endswith((".yaml", ".yml"))
    path = Path(os.path.expanduser(choice)) if is_file else user_profile(choice)
    if not path.exists():
        names = ["none", *sorted(each.stem for each in user_profile().parent.glob("*.yaml"))]
        advice = "" if is_file else f" {suggest(choice, names)}"
        raise BadInput(f"{source}: there is no file {path}.{advice}")
    return [*site, path]
