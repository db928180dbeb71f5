"""From each rank's sums over each update to a step's metrics."""

from collections import Counter
from statistics import fmean

from ...tracking.log import Record

Sums = dict[str, float]
_OF_EXPERTS = ("expert_load_max", "expert_idle_share", "router_balance")
_NO_SUMS = ("flops", "peak_bytes", "grad_norm", "skipped", *_OF_EXPERTS)


def merge(updates: list[list[Sums]]) -> Record:
    """The loss is the mean over updates, and the others over all tokens that were run."""
    total = Counter[str]()
    for sums in (sums for ranks in updates for sums in ranks):
        total.update({name: value for name, value in sums.items() if name not in _NO_SUMS})
    tokens = total.pop("tokens", 0)
    row: Record = {"loss": 0.0} | {
        name: value / (len(updates) if name.startswith("loss") else tokens)
        for name, value in total.items()
    }
    if squared := row.pop("squared_weight", None):
        row["effective_sample_share"] = row["importance_weight"] ** 2 / squared
    row |= {n: fmean(ranks[0][n] for ranks in updates) for n in _OF_EXPERTS if n in updates[0][0]}
    if "skipped" in updates[0][0]:
        norms = [ranks[0]["grad_norm"] for ranks in updates if not ranks[0]["skipped"]]
        row |= {
            "grad_norm": fmean(norms) if norms else None,
            "skipped": int(len(norms) < len(updates)),
        }
    return row
