"""The command that tries the rewards on saved samples."""

import sys
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from ..config.errors import Fatal
from ..config.load import load_config
from .options import Overrides, to_json


def score(
    config: Annotated[Path, typer.Argument(help="A YAML file.")],
    file: Annotated[
        Path,
        typer.Argument(help="Rows of the data, each with its `completion`, `image` or `video`."),
    ],
    overrides: Overrides = None,
) -> None:
    """Run the rewards on saved samples, and print one JSON object for each."""
    from ..api.score import score as score_file

    rewards, errors, count = [], [], 0
    for scored in score_file(
        load_config(config, overrides or [], trains=False), file, hide_torch=True
    ):
        print(to_json(scored))
        count += 1
        if scored["reward"] is not None:
            rewards.append(scored["reward"])
        if scored["error"] is not None:
            errors.append(scored["error"])
    if errors:
        print(f"warning: for {len(errors):,} of {count:,} rows: {errors[0]}", file=sys.stderr)
    if not rewards:
        raise Fatal("no row got a reward")
    low, mean, high = min(rewards), fmean(rewards), max(rewards)
    print(f"{count:,} rows: mean {mean:.4g}, from {low:.4g} to {high:.4g}", file=sys.stderr)
