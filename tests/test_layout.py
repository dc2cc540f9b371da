import ast
import re
import subprocess
import sys
import zipfile
from functools import cache

import pytest
import yaml
from kubernetes.client import V1CronJob, V1PersistentVolumeClaim

from mayfly.cluster import Cluster
from mayfly.job import JobFile
from mayfly.job.diagnostics.warnings import job_warnings
from mayfly.lease import Lease, Phase
from mayfly.step import Attempt, Step
from mayfly.targets.registry import target_names
from tests.support import CHECKOUT
from tests.support.manual import JOBS_IN_THE_DOCS, PAGES

pytestmark = pytest.mark.unit

PACKAGE = CHECKOUT / "plugins/mayfly"
SUBPACKAGES = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}


@cache
def tree_of(path):
    return ast.parse(path.read_text())


@cache
def imports_of(path):
    statements = (node for node in ast.walk(tree_of(path)) if isinstance(node, ast.Import | ast.ImportFrom))
    return [
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in statements
        for alias in node.names
    ]


def layers_in_the_architecture_page():
    """The top layer comes first. What the table does not list lies below all of them."""
    page = (CHECKOUT / "docs/internals/architecture.md").read_text()
    section = page.partition("\n## The packages\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| `(\w+)(?:/|\.py)` \|", section, re.M)


def test_the_architecture_page_lists_each_subpackage_once_and_nothing_else_but_modules():
    layers, modules = layers_in_the_architecture_page(), {path.stem for path in PACKAGE.glob("*.py")}

    assert sorted(each for each in layers if each not in modules | {"util"}) == sorted(SUBPACKAGES - {"util"})


def test_imports_point_down_the_list_in_the_architecture_page():
    layers = layers_in_the_architecture_page()

    assert layers
    for path in PACKAGE.rglob("*.py"):
        if path == PACKAGE / "__init__.py":  # it exports the public names, on first use
            continue
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        forbidden = [f"mayfly.{above}." for above in layers[: layers.index(part) if part in layers else None]]
        forbidden += ["airflow."] * (part not in ("airflow", "ui", "standalone"))
        forbidden += ["pulumi.automation."] * (part != "stacks")
        assert [name for name in imports_of(path) if f"{name}.".startswith(tuple(forbidden))] == [], path


def test_the_folders_of_the_tests_mirror_the_package():
    folders = {path.relative_to(CHECKOUT).parts[1] for path in CHECKOUT.glob("tests/*/**/test_*.py")}

    assert folders - SUBPACKAGES == {"system"}


def test_nothing_imports_a_test_file_or_a_conftest():
    for path in (*CHECKOUT.glob("tests/**/*.py"), *CHECKOUT.glob("benchmarks/*.py")):
        lines = re.findall(r"^\s*(?:from|import) tests\b.*\b(?:test_|conftest).*", path.read_text(), re.M)
        assert lines == [], f"move what {path} imports to tests/support"


def test_adapters_never_import_each_other_and_nobody_else_names_one():
    # Only on `local` can a command kill a node.
    allowed = {("cli/preempting.py", "local")}
    for path in PACKAGE.rglob("*.py"):
        here = path.relative_to(PACKAGE).as_posix()
        named = {name.split(".")[2] for name in imports_of(path) if name.startswith("mayfly.targets.")}
        foreign = {(here, name) for name in named & set(target_names()) if not here.startswith(f"targets/{name}/")}
        assert foreign <= allowed


def test_targets_and_gangs_see_no_lease():
    for path in (*PACKAGE.glob("targets/**/*.py"), *PACKAGE.glob("gang/**/*.py")):
        stored = [name for name in imports_of(path) if name.startswith(("mayfly.lease.", "mayfly.state."))]
        # `pulumi` has no cloud to ask, and so reads the records of its stacks.
        allowed = ("mayfly.state.programs.",) * (path.parent.name == "pulumi")
        assert [name for name in stored if not name.startswith(allowed)] == [], path


def test_the_kubernetes_client_and_its_errors_stay_in_the_gang_and_the_targets():
    for path in PACKAGE.rglob("*.py"):
        here = path.relative_to(PACKAGE).as_posix()
        if not here.startswith(("gang/kubernetes/", "targets/", "airflow/operators/train.py")):
            used = [name for name in imports_of(path) if name.startswith(("kubernetes.", "mayfly.gang.kubernetes.api"))]
            assert used == [], path


def test_only_the_lease_and_its_parts_assign_to_their_fields():
    fields = {name for model in (Lease, Phase, Cluster, Step, Attempt) for name in model.model_fields}
    for path in PACKAGE.rglob("*.py"):
        here = path.relative_to(PACKAGE).as_posix()
        sees_one = any(name.startswith(("mayfly.lease.", "mayfly.state.leases.")) for name in imports_of(path))
        if sees_one and here not in {"lease.py", "step_lease.py"}:
            stores = (each for each in ast.walk(tree_of(path)) if isinstance(getattr(each, "ctx", None), ast.Store))
            places = [ast.unparse(each) for each in stores if isinstance(each, ast.Attribute | ast.Subscript)]
            places = [re.sub(r"^(self|request|latest)\.", "", each) for each in places]  # these are other objects
            edits = [each for each in places if fields & set(re.findall(r"\.(\w+)", each))]
            assert edits == [], path


def test_each_message_in_the_troubleshooting_page_is_one_that_mayfly_has():
    texts = [
        node.value
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(tree_of(path))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    source, page = "\n".join(texts), (CHECKOUT / "docs/guides/troubleshooting.md").read_text()
    quoted = [part.strip() for row in re.findall(r"^\| \*\*(.*?)\*\*", page, re.M) for part in row.split("…")]

    assert len(quoted) > 30
    assert [part for part in quoted if part not in source] == []


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-")
            for each in re.findall(r"^#+ (.*)", page.read_text(), re.M)
        }

    for page in PAGES:
        for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            there = page.parent / name if name else page
            assert there.exists(), (page.name, name)
            assert not anchor or anchor in anchors(there), (page.name, name, anchor)


def test_programs_and_training_code_import_nothing_from_mayfly():
    assert [name for path in CHECKOUT.glob("include/**/*.py") for name in imports_of(path) if "mayfly" in name] == []


@pytest.mark.parametrize("text", JOBS_IN_THE_DOCS)
def test_the_job_files_in_the_docs_are_valid(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)

    job = JobFile(tmp_path / "job.yaml", {"workdir": "."} if "workdir:" in text else {}).job()
    for script in re.findall(r"\S+\.py", " ".join(each.run for each in job.step_jobs)):
        (tmp_path / script).touch()

    assert any(each.run.startswith(("torchrun", "accelerate launch", "deepspeed")) for each in job.step_jobs)
    assert job_warnings(job) == []


def test_the_wheel_carries_every_file_that_the_package_reads(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = "from mayfly.cli.main import main; import mayfly.settings as s; print(s.bundled()); main()"

    init = subprocess.run(
        [sys.executable, "-c", script, "init", tmp_path / "new"], cwd=tmp_path / "site", capture_output=True, text=True
    )

    assert (init.returncode, init.stdout.splitlines()[0]) == (0, str(tmp_path / "site/mayfly/_bundled"))
    for name in ("agent/entrypoint.sh", "toolchain/pulumi_cli/go.sum", "_bundled/include/pulumi_programs/local.py"):
        assert (tmp_path / "site/mayfly" / name).is_file()


def test_the_shipped_cronjob_is_one_that_kubernetes_takes():
    cronjob, claim = yaml.safe_load_all((CHECKOUT / "deploy/mayfly-reaper.cronjob.yaml").read_text())
    pod = V1CronJob.model_validate(cronjob).spec.job_template.spec.template.spec

    assert pod.containers[0].command == ["mayfly", "reap"]
    assert (
        pod.volumes[0].persistent_volume_claim.claim_name == V1PersistentVolumeClaim.model_validate(claim).metadata.name
    )
