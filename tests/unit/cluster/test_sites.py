"""Profiles, flags, sweeps and templates, through the script that `--dry-run` prints."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import DISPATCH_JOB
from typer.testing import CliRunner

from slurmrl.api.login_node.jobs import config_after
from slurmrl.cli.main import make_app
from slurmrl.cluster.backends.slurm import site
from slurmrl.config import profiles
from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, load_config
from slurmrl.config.sweep import load_sweep

PROFILE = """\
cluster:
  partition: gpu
  account: lab
  qos: low
  reservation: mine
  constraint: ib&h100
  exclusive: true
  gpu_type: h100
  gpu_request: gpus-per-node
  memory_gb_per_gpu: null
  mail_user: someone@example.org
  time: 4:00:00
  setup: [module load cuda]
  env: {A: site, B: site}
  sbatch: {nice: 5}
  container: {mounts: [data, "/tmp:/scratch:ro"]}
"""


@pytest.fixture
def script(project, monkeypatch, tmp_path):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("SLURMRL_PROFILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(profiles, "_SITE", tmp_path / "site.yaml")
    (tmp_path / "slurmrl/data").mkdir(parents=True)

    def script(*arguments):
        words = ["run", "config.yaml", "cluster.backend=slurm", *arguments, "--dry-run"]
        result = CliRunner().invoke(make_app(), words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return script


def directives(text):
    return set(re.findall(r"^#SBATCH (.*)", text, re.MULTILINE))


def test_a_profile_gives_the_sites_directives_and_each_can_be_left_out(script):
    profiles.user_profile().write_text(PROFILE)
    asked = directives(script("cluster.gpus_per_node=4"))
    assert asked > {
        "--partition=gpu", "--account=lab", "--qos=low", "--reservation=mine", "--exclusive",
        '--constraint="ib&h100"', "--gpus-per-node=h100:4", "--cpus-per-task=32", "--nice=5",
        "--mail-user=someone@example.org", "--mail-type=END,FAIL", "--time=04:00:00",
    }  # fmt: skip
    assert not any(each.startswith(("--gres", "--mem")) for each in asked)
    names = [re.match(r"--([a-z-]+)", each)[1] for each in asked]
    omitted = [f"cluster.sbatch.{n}=null" for n in names if n not in ("nodes", "ntasks-per-node")]
    assert directives(script(*omitted)) == {"--nodes=1", "--ntasks-per-node=1"}
    assert "--partition=gpu" not in directives(script("--profile", "none"))


def test_the_order_is_site_user_config_override(script, tmp_path):
    profiles._SITE.write_text("cluster: {partition: a, account: a, qos: a, setup: 'echo ${name}'}")
    profiles.user_profile("other").write_text(PROFILE)
    Path("mine.yaml").write_text(
        "model: {path: a/b}\ndata: {train: t}\nrewards: [math]\n"
        "cluster: {account: c, setup: [mine], env: {B: null, C: c}, container: {mounts: [here]}}"
    )
    found = profiles.find_profiles("other")
    cluster = load_config(Path("mine.yaml"), ["cluster.qos=d"], found).cluster
    assert (cluster.partition, cluster.account, cluster.qos) == ("gpu", "c", "d")
    assert cluster.setup == ["echo mine", "module load cuda", "mine"]
    assert cluster.env == {"A": "site", "C": "c"}
    data, here = tmp_path / "slurmrl/data", Path.cwd() / "here"
    assert cluster.container.mounts == [f"{data}:{data}", "/tmp:/scratch:ro", f"{here}:{here}"]
    assert load_config(Path("mine.yaml"), ["cluster.setup=[x]"], found).cluster.setup == ["x"]


@pytest.mark.parametrize(
    ("where", "overrides", "sends"),
    [
        ("site.yaml", [], False),
        ("module/lab.yaml", [], False),
        ("site.yaml", ["tracking.send_samples=true"], True),
        ("site.yaml", ["tracking.uri=http://127.0.0.1:2"], None),
        ("slurmrl/profile.yaml", [], None),
    ],
)
def test_only_a_server_of_the_users_choice_gets_samples(script, tmp_path, where, overrides, sends):
    (profile := tmp_path / where).parent.mkdir(exist_ok=True)
    profile.write_text("tracking: {uri: 'http://127.0.0.1:1'}")
    assert load_config(Path("config.yaml"), overrides, [profile]).tracking.send_samples is sends


def test_a_site_cannot_choose_for_the_user_to_send_samples(script):
    profiles._SITE.write_text("tracking: {send_samples: true}")
    with pytest.raises(BadInput, match="belongs in a config or your own profile"):
        script()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cluster: {partiton: a}", r"the profile .*profile.yaml: .*Did you mean 'partition'"),
        ("partition: a", r"Did you mean 'cluster.partition'"),
        ("trainer: {lr: 1}", "trainer belongs in a config"),
        ("- a", "it must hold keys and values"),
        ("cluster: {container: {mounts: ['/a:/b,/c:/d']}}", "mounts.0 must be one PATH"),
    ],
)
def test_a_mistake_in_a_profile_is_named(script, content, message):
    profiles.user_profile().write_text(content)
    with pytest.raises(BadInput, match=message):
        script()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-p a -A b -t 45:00 -q c -J d -d afterok:7", "--partition=a --account=b --time=00:45:00 "
         "--qos=c --job-name=d --dependency=afterok:7"),
        ("--time=2-0 --gpus-per-node a100:2 --exclusive", "--time=2-00:00:00 --gres=gpu:a100:2 "
         "--exclusive"),
        ("--slurm-partition a --slurm-account b --duration 1.5 --ngpu-per-node 4 --copycode",
         "--partition=a --account=b --time=01:30:00 --gres=gpu:4"),
        ("--slurm-job-time 4:00:00 --duration 1 --pre-timeout-signal 600", "--time=04:00:00 "
         "--signal=B:USR1@600"),
        ("--extra-sbatch-args=--nice=3 --extra-sbatch-args=--contiguous", "--nice=3 --contiguous"),
        ("--job-name ${seed}", '--job-name="${seed}"'),
    ],
)  # fmt: skip
def test_flags(script, flags, expected):
    assert directives(script(*flags.split())) > set(expected.split())


def test_a_command_line_for_cosmos_rl(project):
    (image := project.folder / "rl.sqsh").write_bytes(b"hsqs")
    words = "--config-path config.yaml --output-root-path out --container rl.sqsh --dry-run"
    words += " --mount-dirs /tmp:/a,/var:/b/ run_dir=null cluster.backend=slurm"
    text = project.call(*words.split(), "cluster.container.runtime=pyxis").stdout
    assert f"--output={project.folder}/out/tiny-20" in text and f"--container-image={image}" in text
    assert "mounts+=,/tmp:/a\n" in text and "mounts+=,/var:/b/\n" in text
    error = project.call("config.yaml", "--n-rollout-replicas", "2", expect=2).stderr
    assert "rollout.nodes" in error


def test_later_jobs_do_not_wait_for_the_first_ones_dependency(project):
    config = load_config(project.folder / "config.yaml", ["cluster.sbatch.dependency=afterok:7"])
    (submission := project.run.submission(1)).folder.mkdir(parents=True)
    submission.config_path.write_text(dump_config(config))
    assert config_after(submission, []).cluster.sbatch == {"dependency": None}


def test_a_sweep_has_a_run_for_each_combination(project, script):
    sweeps = ["trainer.lr=1e-6,2e-6", "rewards=[math],[exact, 'a,b.py:f']"]
    configs = load_sweep(project.folder / "config.yaml", [], [], sweeps)
    assert [(c.trainer.lr, len(c.rewards)) for c in configs] == [
        (1e-6, 1), (1e-6, 2), (2e-6, 1), (2e-6, 2)
    ]  # fmt: skip
    assert configs[0].run_dir == str(project.run.root / "lr-1e-6_rewards-math")
    assert {config.tracking.experiment for config in configs} == {"tiny"}
    assert len({config.name for config in configs}) == len({c.run_dir for c in configs}) == 4
    assert script("--sweep", "seed=1,2,3", "run_dir=null").count("#!/bin/bash") == 3
    for bad, message in [("seed=1,", "no empty value"), ("seed=1,01", "mean the same")]:
        with pytest.raises(BadInput, match=message):
            script("--sweep", bad)


def test_a_template_adds_to_ours_under_any_placement(script):
    Path("my.j2").write_text(
        '{% extends "job.sbatch.j2" %}\n'
        "{% block directives %}#SBATCH --comment={{ config.seed }}{% endblock %}\n"
        "{% block prologue %}ls {{ run_dir | quote }}{% endblock %}\n"
        "{% block epilogue %}echo over{% endblock %}\n"
    )
    plain = script("rollout.nodes=1").splitlines()
    lines = script("rollout.nodes=1", "cluster.template=my.j2").splitlines()
    added = ["#SBATCH --comment=0", f"ls {Path.cwd()}/run", "echo over"]
    assert [line for line in lines if line not in plain] == added
    assert [*filter(None, plain)] == [line for line in lines if line and line not in added]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{% block prolog %}x{% endblock %}", "Did you mean 'prologue'"),
        ("\nmodule load x", "this text is in no block"),
        ("{% block prologue %}{{ nope }}{% endblock %}", "'nope' is undefined"),
        ("\n{% block prologue %}", "line 2"),
    ],
)
def test_a_mistake_in_a_template_is_named(script, text, message):
    Path("my.j2").write_text('{% extends "job.sbatch.j2" %}' + text)
    with pytest.raises(BadInput, match=message):
        script("cluster.template=my.j2")


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("cluster.env.INNOCENT=${oc.env:HF_TOKEN}", "cluster.env.INNOCENT"),
        ("cluster.sbatch.comment=x-made-up-token-y", "cluster.sbatch.comment"),
        ("cluster.setup=export WANDB_API_KEY=abc", "cluster.setup"),
    ],
)
def test_a_secret_is_refused_wherever_it_would_be_saved(script, monkeypatch, override, key):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    with pytest.raises(BadInput, match=f"{key} holds the value of") as refusal:
        script(override)
    assert "made-up-token" not in str(refusal.value)
    assert "$(cat" in script("cluster.setup=export HF_TOKEN=$(cat ~/token)")


@pytest.mark.parametrize(
    ("runtime", "override", "message"),
    [
        ("pyxis", "run_dir=a,b", "run_dir: pyxis cannot mount .*a,b, because of the ','"),
        ("pyxis", "run_dir=a$b", r"run_dir: pyxis cannot mount .* because of the '\$'"),
        ("enroot", "cluster.container.mounts=['/tmp:/a#b']", "mounts.0: enroot cannot mount /a#b"),
        ("apptainer", "run_dir=a:b", "run_dir: .* colon"),
        ("enroot", "cluster.container.image=docker://a/b", "enroot needs a file"),
        ("pyxis", "cluster.container.image=config.yaml", "pyxis needs a .sqsh"),
        ("auto", "cluster.container.mounts=/no/such", "mounts.0: there is no /no/such"),
    ],
)
def test_what_a_runtime_cannot_carry_is_refused_by_name(script, runtime, override, message):
    Path("rl.sqsh").write_bytes(b"hsqs")
    with pytest.raises(BadInput, match=message):
        script("cluster.container.image=rl.sqsh", f"cluster.container.runtime={runtime}", override)


def test_a_proposal_fits_the_nodes_of_the_best_gpu_partition():
    groups = site.parse_sinfo(
        "cpu*|up|2-00:00:00|90|128|256000|(null)\n"
        "old|down|infinite|99|64|512000|gpu:v100:8\n"
        "gpu|up|4:00:00|2|48|256000|gpu:a100:4(S:0,2),scratch:100\n"
        "gpu|up|4:00:00|16|112|2063000|gpu:h100:8(S:0-1)\n"
    )
    expected = {"partition": "gpu", "time": "4:00:00", "gpu_type": "h100", "gpus_per_node": 8}
    expected |= {"cpus_per_gpu": 14, "memory_gb_per_gpu": 239}
    assert site.propose(groups, None, None).items() >= expected.items()
    assert site.propose(groups, "gpu", "a100")["gpus_per_node"] == 4
    assert site.propose(groups, "cpu", None)["gpus_per_node"] == 0


@pytest.mark.parametrize(
    ("line", "expected"),
    [("sta", "status"), ("config.yaml --slurm-p", "--slurm-partition"), ("run a seed", "seed=")],
)
def test_the_shell_completes(line, expected):
    words = f"dispatch_job {line}"
    asked = {"_DISPATCH_JOB_COMPLETE": "complete_bash", "COMP_WORDS": words}
    asked["COMP_CWORD"] = str(words.count(" "))
    assert subprocess.check_output([DISPATCH_JOB], env=asked, text=True).split() == [expected]
