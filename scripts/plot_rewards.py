"""Draw a run's training and held-out reward.

dispatch_job metrics RUN | python scripts/plot_rewards.py OUT.png
"""

import json
import sys

from matplotlib.figure import Figure

rows = [json.loads(line) for line in sys.stdin]
figure = Figure(figsize=(7, 3.4), layout="constrained")
axes = figure.subplots()
for name, label, style in (
    ("reward", "training, sampled", "-"),
    ("eval_reward", "held out, greedy", "o-"),
):
    points = [(row["step"], row[name]) for row in rows if name in row]
    axes.plot(*zip(*points, strict=True), style, label=label)
axes.set(xlabel="step", ylabel="reward", ylim=(0, None))
axes.legend(loc="lower right")
axes.grid(alpha=0.3)
figure.savefig(sys.argv[1], dpi=100)
