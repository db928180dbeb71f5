"""How time and memory grow at ten times the size, and what a refusal costs.

python benchmarks/cpu/growth              runs every script of this folder
python benchmarks/cpu/growth/SCRIPT.py    runs one
"""

import subprocess
import sys
from pathlib import Path

statuses = []
for script in sorted(Path(__file__).parent.glob("[!_]*.py")):
    if script.name != "measure.py":
        print(f"\n{script.name}\n", flush=True)
        statuses.append(subprocess.run([sys.executable, script], check=False).returncode)
sys.exit(any(statuses))
