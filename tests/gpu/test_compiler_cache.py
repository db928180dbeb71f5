"""Triton's and Inductor's kernels, and their tuning, serve a job with another scratch folder."""

import os
import subprocess
import sys
from pathlib import Path

from slurmrl.cluster.node.cache_archive import contents_of
from slurmrl.cluster.node.compiler_cache import CompilerCache, compiler_variables
from slurmrl.cluster.node.keeper import scratch_folder
from slurmrl.config.schema import Config

KERNELS = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], key=["count"])
@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)

def layer(x):
    return (x.T.contiguous().sin() * x.pow(2).mean(-1).rsqrt()).softmax(-1)

x = torch.randn(1000, 3000, device="cuda", requires_grad=True)
y = torch.empty_like(x)
double[lambda meta: [triton.cdiv(x.numel(), meta["BLOCK"])]](x, y, x.numel())
assert torch.equal(y, 2 * x)
found = torch.compile(layer, dynamic=True)(x)
found.square().sum().backward()
torch.testing.assert_close(found, layer(x))
"""


def test_a_second_job_compiles_and_tunes_nothing(tmp_path, model, monkeypatch):
    monkeypatch.setenv("SLURMRL_CACHE_DIR", str(tmp_path / "cache"))
    (script := tmp_path / "kernels.py").write_text(KERNELS)

    def job():
        """Returns its scratch folder, which is gone, and the files that its compilers wrote."""
        with scratch_folder() as scratch:
            variables = compiler_variables(Path(scratch), "trainer")
            folder = Path(variables["TRITON_CACHE_DIR"]).parent
            unpacking, saving = (CompilerCache(Path(scratch), "trainer") for _ in range(2))
            unpacking.open(Config(), model, on_gpu=True, saves=False)
            unpacking.close()
            before = {name: (folder / name).stat().st_ino for name in contents_of(folder)}
            subprocess.run([sys.executable, script], env=os.environ | variables, check=True)
            after = {name: (folder / name).stat().st_ino for name in contents_of(folder)}
            saving.open(Config(), model, on_gpu=True, saves=True)
            saving.note_progress()
            saving.close()
        return Path(scratch), {Path(name).suffix for name, _ in after.items() - before.items()}

    first, written = job()
    assert {".cubin", ".json", ".best_config"} <= written
    assert job()[1] <= {".py"}  # Inductor may write its sources again
    assert not first.exists()
