"""A sample of the faults that benchmarks/cpu/inject.py tries, and proof that it can find one."""

import re
import subprocess
import sys

from harness import ROOT, SUPPORT


def inject(*arguments, put_back=None):
    """It takes an interpreter over, and so gets one of its own."""
    patch = ["--patch", SUPPORT / f"injection/put_back/{put_back}.py"] if put_back else []
    command = [sys.executable, ROOT / "benchmarks/cpu/inject.py", *arguments, *patch]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_a_sample_of_faults_loses_nothing():
    status, output = inject("--sample", "100")
    assert status == 0, output
    assert re.search(r"^\| all \| 100 \|.* 0 \| 0 \|$", output, re.M), output


def test_it_finds_a_failed_listing_that_reads_as_empty():
    only = "ESTALE in listdir.* add_training_settings "
    status, output = inject("--stories", "train", "--only", only, put_back="empty_listing")
    assert status == 1, output
    assert re.search(r"FAILED: \w+ ESTALE in listdir.*\n  export: ", output), output


def test_it_finds_a_batch_that_is_saved_as_consumed_without_its_update():
    status, output = inject("--stories", "reward", "--sample", "0", put_back="consumed_batch")
    assert status == 1, output
    assert "tickets 1 to 9 were taken, but never trained on" in output, output
