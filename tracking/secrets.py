"""Keeping credentials out of MLflow, which many more people can read than a run directory.

A new config holds none. But a user's template, a sample or the text of an error may.
"""

import os
import re
from collections.abc import Iterable

from ..config.schema import Config
from ..config.secrets import SHORTEST, looks_secret, secret_variables

HIDDEN = "[hidden]"
_ASSIGNMENT = re.compile(r"""\b(\w+)=(?=((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'";\\])+))""")


def known_secrets(config: Config) -> list[str]:
    """The values of the secrets that this process and a job of `config` have, the longest first."""
    found = (secret_variables(config, each).values() for each in (os.environ, config.cluster.env))
    values = {value.strip() for each in found for value in each}
    return sorted((value for value in values if len(value) >= SHORTEST), key=len, reverse=True)


def hide(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def hide_in_script(script: str, secrets: Iterable[str]) -> str:
    """Also without what it assigns to a secret's name."""
    for name, value in _ASSIGNMENT.findall(script):
        if looks_secret(name, value):
            script = script.replace(f"{name}={value}", f"{name}={HIDDEN}")
    return hide(script, secrets)
