"""Keeping credentials out of MLflow, which many more people can read than a run directory.

A new config holds none. But a user's template, a sample or the text of an error may.
"""

import re
from collections.abc import Iterable

from ..config.secrets import HIDDEN, hide, looks_secret

_ASSIGNMENT = re.compile(r"""\b(\w+)=(?=((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'";\\])+))""")


def hide_in_script(script: str, secrets: Iterable[str]) -> str:
    """Hide the known `secrets`, and any value that the script assigns to a secret's name."""
    for name, value in _ASSIGNMENT.findall(script):
        if looks_secret(name, value):
            script = script.replace(f"{name}={value}", f"{name}={HIDDEN}")
    return hide(script, secrets)
