"""Training only on the rows whose pass rates, as `eval` has measured them, are within bounds."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from ...config.errors import BadInput
from ...config.schema import Source
from ..readers.reading import read_rows
from ..sets import DataSet
from .splits import StoredSet

_COLUMNS = {"row_id", "pass_rate"}
_ORIGIN = "`dispatch_job eval CONFIG --split train` writes such a file."


def filter_by_pass_rate(part: StoredSet) -> None:
    """Take the rows out of training that are beyond the set's bounds, or that have no pass rate."""
    source, key = part.data_set.source, part.data_set.key
    rates = defaultdict[int, list[float]](list)  # copies of a row have one id
    for whole, rate in read_pass_rates(part.data_set):
        rates[whole].append(rate)
    for place in list(part.places()):
        found = rates.get(part.wholes[place - part.first])
        if not found or not _is_within(fmean(found), source):
            part.unwanted.add(place)
            part.counts["out_of_bounds" if found else "unrated"] += 1
    if not part.rows and not part.counts["out_of_bounds"]:
        raise BadInput(
            f"{key}.pass_rates: {source.pass_rates} has none of the rows of {part.origin}. "
            f"They must have the same columns, after any transform. {_ORIGIN}"
        )
    if not part.rows:
        raise BadInput(
            f"{key}: no row's pass rate is within min_pass_rate and max_pass_rate, which by "
            "default leave out 0 and 1. Widen them, or evaluate with more --samples."
        )


def read_pass_rates(data_set: DataSet) -> Iterator[tuple[int, float]]:
    """Yield the hash that each `row_id` stands for, and its pass rate."""
    file, key = Source(data_set.source.pass_rates or ""), f"{data_set.key}.pass_rates"
    for where, row in read_rows(file, key, True, _COLUMNS):
        try:
            whole, rate = int(row["row_id"], 16), float(row["pass_rate"])
        except (KeyError, TypeError, ValueError):
            raise BadInput(f"{key}: {where} needs a row_id and a pass_rate. {_ORIGIN}") from None
        if not 0 <= rate <= 1:
            raise BadInput(f"{key}: {where}: pass_rate must be from 0 to 1, not {rate:g}")
        yield whole, rate


def _is_within(rate: float, source: Source) -> bool:
    low, high = source.min_pass_rate, source.max_pass_rate
    return (rate > 0 if low is None else rate >= low) and (
        rate < 1 if high is None else rate <= high
    )
