"""Recognizing secrets, to refuse them in a config and to hide them in what leaves the run.

A config is saved with the run, so it may hold none. A user's template, a sample or the text of an
error still may, and many more people can read MLflow than a run directory.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .errors import BadInput
from .schema import Config

HIDDEN = "[hidden]"
SHORTEST = 8
"""A shorter value would turn up in other text by chance."""
_ADVICE = "it would be saved with the run. Export it in your shell instead: the job inherits it."

# These four are for names, once they are in capitals with underscores between the words.
_MAYBE = re.compile(
    r"PASS(WORD|WD|PHRASE)|(^|_)(SECRETS?|CREDENTIALS?|AUTHORIZATION|TOKEN|(API|ACCESS)_?KEY)($|_)"
    r"|(^|_)(KEYS?|PAT|PASS|PW|AUTH|JWT|CREDS|COOKIE|DSN|WEBHOOK(_URL)?)(_?\d+)?$|_PWD$"
)
_SURELY = re.compile(
    r"(PASSWORD|SECRET|API_?KEY|AUTHORIZATION|(^|(HF|HUB|AUTH|ACCESS|API)_)TOKEN)$"
)
_SURELY_AS_VARIABLE = re.compile(
    r"(PASSWD|PASSPHRASE|CREDENTIALS|TOKEN|(JUDGE|GRADER|SERVICE|SECRET|PRIVATE|ACCESS|API|AUTH"
    r"|MASTER|ADMIN|LICEN[CS]E|SIGNING|ENCRYPTION|OPENAI|ANTHROPIC|WANDB|HF)_?KEYS?)(_?\d+)?$"
)
# The name of a column, of a model's token, or of a setting about a secret.
_NEVER = re.compile(
    r"(^|_)((ANSWER|PROMPT|SORT|CACHE|PRIMARY|PARTITION|OBJECT|PUBLIC|GPG)_KEYS?"
    r"|(EOS|BOS|PAD|UNK|SEP|STOP|PER|MAX|MAX_NEW)_TOKEN)$|_(PATH|FILE|DIR|ENV|NAME)$"
)

# A switch, vLLM's word for no key, a special token, or a path.
_SETTING = re.compile(
    r"(?i:|[01]|true|false|yes|no|on|off|none|empty)|<.*>|~?/[a-z_.][a-z0-9_.-]*(/[\w.-]+)*/?"
)
_WORDS = re.compile(r"\d+|[a-z]+\d{0,2}([_./-][a-z]+\d{0,2}){0,2}")
_RANDOM = re.compile(
    r"sk-.*|(?=[\w+/=.:~-]{12,512}$)(?=.*[A-Za-z\d]{10}).*\d[A-Za-z].*\d[A-Za-z].*"
)
_CREDENTIAL = re.compile(
    r"(?<![\w/.-])(sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|xox[abp]-[\w-]{20,})|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|https?://[^/\s$]+@|://[^/\s:]*:[^/\s$]+@"
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])-*(\w[\w-]*)=["']?([^\s"';,{]*)""")
# A value may hold further assignments. It ends after 256 pieces, or each would scan all the rest.
_WHOLE_ASSIGNMENT = re.compile(
    r"""\b(\w+)=(?=((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|=|[^\s'";\\=]+){1,256}))"""
)
_SCRIPTS = ("cluster.setup", "cluster.container.options", "cluster.sbatch.export")


def looks_secret(name: str, value: str) -> bool:
    """Whether a value may be a secret. It errs towards yes, for callers that only hide it."""
    if _CREDENTIAL.search(value):
        return True
    name = _in_capitals(name)
    if _NEVER.search(name) or _SETTING.fullmatch(value):
        return False
    return bool(_SURELY.search(name) or _SURELY_AS_VARIABLE.search(name) or _MAYBE.search(name))


def is_secret(name: str, value: str) -> bool:
    """Whether a value is a secret. It errs towards no, for callers that refuse a config.

    If the name leaves a doubt, the value decides: TASK_KEY=algebra is no secret, nor is the
    argument `judge_key: Verdict`.
    """
    if not looks_secret(name, value):
        return False
    if _CREDENTIAL.search(value) or _SURELY.search(_in_capitals(name)) or _RANDOM.fullmatch(value):
        return True
    is_opaque = len(value) >= SHORTEST and not _WORDS.fullmatch(value)
    return name.isupper() and bool(_SURELY_AS_VARIABLE.search(name) or is_opaque)


def secret_variables(config: Config, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that look secret or hold a reward's API key, and any that repeat one."""
    keys = _key_variables(config)
    found = {n: v for n, v in variables.items() if n in keys or looks_secret(n, v)}
    values = [value for value in found.values() if len(value) >= 2 * SHORTEST]
    return found | {n: v for n, v in variables.items() if any(value in v for value in values)}


def known_secrets(config: Config) -> list[str]:
    """The values of the secrets that this process and a job of `config` have, the longest first."""
    found = (secret_variables(config, each).values() for each in (os.environ, config.cluster.env))
    values = {value.strip() for each in found for value in each}
    return sorted((value for value in values if len(value) >= SHORTEST), key=len, reverse=True)


def hide(text: str, secrets: Iterable[str]) -> str:
    """Replace the `secrets` in a text. Pass the longest first, since one may hold another."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def hide_in_script(script: str, secrets: Iterable[str]) -> str:
    """Hide the known `secrets`, and any value that the script assigns to a secret's name."""
    for name, value in _WHOLE_ASSIGNMENT.findall(script):
        if looks_secret(name, value):
            script = script.replace(f"{name}={value}", f"{name}={HIDDEN}")
    return hide(script, secrets)


def refuse_secrets(config: Config, values: Mapping[str, Any]) -> None:
    """Refuse a secret in `values`, by dotted key, whether typed or from `${oc.env:...}`."""
    keys = _key_variables(config)
    in_shell = {
        name: value
        for name, value in os.environ.items()
        if name in keys or is_secret(name, value)
        # A password such as `postgres` may be in a path by chance.
        if len(value) >= (2 * SHORTEST if value.isalpha() and value.islower() else SHORTEST)
    }
    for key, value in values.items():
        for name, text in _texts(key.rpartition(".")[2], value):
            for variable in (each for each, secret in in_shell.items() if secret in text):
                raise BadInput(f"{key} holds the value of {variable}, and {_ADVICE}")
            if key in _SCRIPTS or key.endswith(".command"):
                refuse_in_script(key, text)
            is_variable = key.startswith("cluster.env.")
            is_key = is_variable and name in keys and not _SETTING.fullmatch(text)
            if is_key or ((is_variable or ".args." in key) and is_secret(name, text)):
                raise BadInput(f"{key} looks like a secret, and {_ADVICE}")


def refuse_in_script(where: str, script: str) -> None:
    """Refuse a secret in a script. One that is filled in later, as in `KEY=$(cat f)`, is fine."""
    for name, value in _ASSIGNMENT.findall(script):
        if not re.search(r"[$`]", value) and is_secret(name, value):
            raise BadInput(f"{where} holds the value of {name}, and {_ADVICE}")
    if _CREDENTIAL.search(script):
        raise BadInput(f"{where} holds what looks like a secret, and {_ADVICE}")


def _key_variables(config: Config) -> set[str]:
    """The variables that hold the API keys of `judge` and `remote`, whatever their names."""
    rewards = config.all_rewards.values()
    return {str(each.args["api_key_env"]) for each in rewards if "api_key_env" in each.args}


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each text in a value, with the name that it stands under."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for inner, item in value.items():
            yield from _texts(inner, item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(name, item)


def _in_capitals(name: str) -> str:
    return re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).upper()
