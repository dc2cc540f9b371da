"""What a run records of its origin, `run --like`, and `diff`."""

import json
import os
import shutil
import subprocess
import tarfile

import pytest

from mayfly.airflow.params import params_of, request_from
from mayfly.errors import BadInputError
from mayfly.gang.kubernetes.status import digest_in
from mayfly.job.pod_config import TRAIN_CONTAINER
from mayfly.lifecycle.comparison import compare
from mayfly.lifecycle.run import repeat
from mayfly.planning.discovery import job_files_in
from mayfly.planning.validation import load_job
from mayfly.provenance import masked
from mayfly.storage.run_storage import layout_of
from tests.support import CHECKOUT, make_lease, spec_of
from tests.support.month import Month, root_of

pytestmark = pytest.mark.integration

DIGEST = "sha256:" + "ab" * 32


@pytest.fixture
def month(tmp_path):
    return Month(tmp_path)


def record_of(lease):
    return json.loads((root_of(lease) / "run.json").read_text())


def code_of(lease):
    with tarfile.open(layout_of(lease).workdir) as archive:
        return archive.extractfile("train.py").read().decode()


@pytest.mark.parametrize("path", job_files_in(CHECKOUT / "include/jobs"), ids=lambda path: path.stem)
def test_each_example_job_is_repeated_as_it_was(path):
    lease = make_lease().model_copy(update={"job": load_job(path)})

    assert repeat.job_like(lease, {"publish": "true"}, None) == lease.job


def test_a_repeat_has_the_old_code_and_settings_with_its_overrides_on_top(month):
    old = month.run(envs={"LR": "0.1", "NOTE": "two\nlines"}, overrides={"num_nodes": "1", "envs.LR": "0.2"})
    shutil.rmtree(month.code)
    (month.folder / "job.yaml").unlink()

    new = month.start(like=old, overrides={"envs.LR": "0.3"})

    assert (code_of(new), new.workdir_sha256) == ("lr = 0.1\n", old.workdir_sha256)
    assert new.job.envs == {"LR": "0.3", "NOTE": "two\nlines"}
    record = record_of(month.finish(new))
    assert (record["like"], month.latest()) == (old.run, old.run)
    assert record["overrides"] == {"num_nodes": "1", "envs.LR": "0.3", "publish": "false"}


def test_runs_of_the_same_code_share_one_archive_whenever_it_was_checked_out(month):
    month.run()
    os.utime(month.code / "train.py", (1e9, 1e9))
    month.run()
    assert len(month.archives()) == 1

    (month.code / "train.py").write_text("lr = 0.2\n")
    month.run()
    assert len(month.archives()) == 2


def test_the_record_has_the_commit_the_inputs_and_no_secret(month):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=month.code, text=True).strip()

    git("init", "-q"), git("add", "."), git("commit", "-qm", "Start")
    (month.folder / "data.csv").write_text("1")
    keys = {"envs": {"HF_TOKEN": "hunter2", "LR": "0.1"}, "file_mounts": {"/data.csv": "data.csv"}}
    clean = record_of(month.run(overrides={"envs.DB": "postgres://me:hunter2@db/x"}, **keys))
    (month.code / "train.py").write_text("lr = 1\n")
    (month.folder / "data.csv").write_text("22")
    dirty = record_of(month.run(**keys))

    assert [clean["git"], dirty["git"]] == [{"commit": git("rev-parse", "HEAD"), "dirty": x} for x in (False, True)]
    assert (clean["job_file"]["run"], clean["envs"]["LR"]) == ("python train.py", "0.1")
    assert "hunter2" not in json.dumps(clean)
    assert len({each["inputs"]["/data.csv"]["version"] for each in (clean, dirty)} - {None}) == 2


def test_only_credentials_are_masked():
    usual = {"MAX_TOKENS": "5", "TOKENIZER": "bert", "PAD_TOKEN": "<pad>", "URL": "https://example.com:8/a@b"}

    assert masked(usual) == usual
    assert masked([{"name": "WANDB_API_KEY", "value": "x"}]) == [{"name": "WANDB_API_KEY", "value": "***"}]


@pytest.mark.parametrize(
    "text",
    [
        "{HF_TOKEN: hunter2, LR: 1}",
        '{"WANDB_API_KEY":"hunter2"}',
        "{env: [{name: DB_PASSWORD, value: hunter2}]}",
        "export AZURE_STORAGE_KEY='a hunter2'\npython train.py",
        "pip install git+https://ghp_hunter2aaaaaaaaaaaaaaaaaaaaa@example.com/x",
        "https://example.com/x?sv=1&sig=hunter2&se=2",
    ],
)
def test_a_credential_within_a_text_is_masked(text):
    assert "hunter2" not in masked(text)


def test_a_script_that_only_names_a_credential_is_left_whole():
    script = 'pip install git+ssh://git@example.com/x\nTOKEN="$HF_TOKEN" train --token=$HF_TOKEN --max_tokens=5'

    assert masked(script) == script


def test_diff_says_that_a_credential_differs_without_showing_it():
    leases = [make_lease(envs={"HF_TOKEN": each}) for each in ("one", "other")]

    assert compare(leases)["settings"] == {"envs.HF_TOKEN": ["***", "***"]}


def test_a_value_that_a_command_sets_on_a_repeat_counts_although_the_file_has_it_too():
    job = make_lease(envs={"LR": "0.1"}).job
    of_the_form = {key: param.value for key, param in params_of(job).items()} | {"like": "old"}

    assert request_from({"like": "old", "envs.LR": "0.1"}, job).overrides == {"envs.LR": "0.1"}
    assert request_from(of_the_form, job).overrides == {}


def test_a_repeat_says_that_its_data_has_changed(month):
    (month.folder / "data.csv").write_text("1")
    old = month.run(file_mounts={"/data.csv": "data.csv"})
    assert list(repeat.differences(month.start(like=old), old)) == []

    (month.folder / "data.csv").write_text("22")

    assert "data.csv has changed since" in next(repeat.differences(month.start(like=old), old))


def test_a_repeat_reads_the_same_run_although_there_is_a_newer_latest(month):
    first = month.run("base")
    old = month.run(file_mounts={"/base": "run://base/latest"})
    month.run("base")

    assert month.start(like=old).inputs["/base"].run == first.run


def test_a_run_whose_code_is_gone_says_why(month, mayfly):
    pruned = month.run(days_ago=40)
    (month.code / "train.py").write_text("new")
    older = month.run().model_copy(deep=True)
    older.origin.version = None
    mayfly("prune", "--older-than", "30d")

    with pytest.raises(BadInputError, match="is missing: it was pruned on"):
        month.start(like=pruned)
    with pytest.raises(BadInputError, match="its Mayfly kept no workdirs"):
        month.start(like=older)
    assert code_of(month.start(like=pruned, overrides={"workdir": str(month.code)})) == "new"


@pytest.mark.parametrize(
    ("image_id", "digest"),
    [(f"mirror.example/library/python@{DIGEST}", DIGEST), (DIGEST, None), (f"import-2026@{DIGEST}", None), ("", None)],
)
def test_only_a_digest_that_a_registry_knows_is_taken(image_id, digest):
    pod = {"status": {"containerStatuses": [{"name": TRAIN_CONTAINER, "imageID": image_id}]}}

    assert digest_in([pod], "python:3.13-slim") == digest


def test_the_first_digest_holds_for_every_attempt_and_mirror():
    lease = make_lease(image="python:3.13")
    lease.pin_image("python:3.13", DIGEST)
    lease.pin_image("python:3.13", "sha256:later")

    assert spec_of(lease).pinned("mirror.example/python:3.13") == f"mirror.example/python:3.13@{DIGEST}"


def test_diff_shows_settings_code_and_metrics(month, mayfly):
    one = month.run(envs={"LR": "0.1", "SAME": "x"})
    (month.code / "train.py").write_text("lr = [bold]0.2\n")
    other = month.run(accuracy=0.95, envs={"LR": "0.2", "SAME": "x"})

    found = json.loads(mayfly("diff", one.run, other.run, "--json"))

    assert (found["settings"], found["metrics"]["accuracy"]) == ({"envs.LR": ["0.1", "0.2"]}, ["0.9", "0.95"])
    assert {"time", "cost"} <= {name for name, rows in found.items() if rows}
    assert "  -lr = 0.1\n  +lr = [bold]0.2\n" in mayfly("diff", one.run, other.run)
