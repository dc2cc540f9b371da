"""Users' own Pulumi programs, through the real engine."""

import json
import os
import shutil
import threading
from pathlib import Path

import psutil
import pytest

from mayfly.errors import BadInputError, LeakError, ProvisionError, UnconfirmedError
from mayfly.reaper.sweep import sweep
from mayfly.stacks.orphans import MARK
from mayfly.state.programs import OwnStack
from mayfly.targets.registry import target_of
from tests.standins.emulators import emulator
from tests.standins.google import Google
from tests.support import ClockAfter, needs_local_clusters, notes, stacks_in, wait_for
from tests.support.bare_run import BareRun
from tests.support.clouds import AKS, AZUREML, GKE, Run, add_workspace, created, use
from tests.support.own_programs import ON_ITS_CLOUD, connection_to
from tests.support.shared_cluster import shared_cluster

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]

TOKEN = "sesame-0123456789"
USER = {"token": TOKEN, "exec": {"command": "x", "env": [{"name": "AWS_SECRET_ACCESS_KEY", "value": f"{TOKEN}-2"}]}}
KUBECONFIG = {
    "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:9"}}],
    "users": [{"name": "u", "user": USER}],
    "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
}
NOTE = """
import json, pulumi
def note(name, text="text"):
    return pulumi.CustomResource("notes:index:Note", name, {{"path": "{folder}/" + name, "text": text}})
KUBECONFIG = {kubeconfig!r}
"""
EXPORT = "pulumi.export('kubeconfig', pulumi.Output.secret(KUBECONFIG))"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """The folder in which the provider `notes` creates its resources."""
    for name in ("bin", "cloud", "infra"):
        (tmp_path / name).mkdir()
    notes.install(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    (tmp_path / "infra/shared.py").write_text(NOTE.format(folder=tmp_path / "cloud", kubeconfig=KUBECONFIG))
    return tmp_path / "cloud"


def start(cloud, code, run_id="one", **options):
    (cloud.parent / "infra/main.py").write_text(f"from shared import *\n{code}\n")
    return Run(cloud.parent, run_id, placements=[{"target": "pulumi", "program": "infra/main.py", **options}])


def resources_in(cloud):
    return sorted(path.name for path in cloud.iterdir() if not path.suffix)


def assert_nothing_is_left(cloud, home):
    assert (resources_in(cloud), stacks_in(home / "pulumi/state"), OwnStack.all(pytest.fail)) == ([], [], [])
    assert list(home.glob("unpacked-programs/[!.]*")) == []


def killed_in_the_create(run, cloud, process_name):
    """Kills a Pulumi process while it creates the note `slow`, which the cloud then finishes."""
    (cloud / "slow.hold").touch()

    def kill():
        wait_for((cloud / "slow.busy").exists, "the create")
        ours = [each for each in psutil.Process().children(recursive=True) if MARK in each.environ()]
        [victim] = [each for each in ours if (each.name() == "pulumi") == (process_name == "the CLI")]
        victim.kill()

    killer = threading.Thread(target=kill)
    killer.start()
    with pytest.raises(ProvisionError):
        run.provision()
    killer.join()
    (cloud / "slow").touch()


def test_a_file_is_frozen_with_its_imports_and_gets_the_runs_facts_and_its_config(cloud, home):
    code = f"""
def program(name, num_nodes, size):
    config = pulumi.Config()
    given = [size, config.get("version"), config.get_object("tags")]
    note("facts", json.dumps([name, pulumi.get_stack(), num_nodes, *given]))
    {EXPORT}
"""
    run = start(cloud, code, config={"size": 3, "version": "1.30", "tags": {"on": True, "country": "NO"}})
    shutil.rmtree(cloud.parent / "infra")

    cluster = run.provision()

    facts = [cluster.name, cluster.name, 1, 3, "1.30", {"on": True, "country": "NO"}]
    assert json.loads((cloud / "facts").read_text()) == facts
    run.destroy()
    assert_nothing_is_left(cloud, home)


@pytest.mark.parametrize(
    "exported", ["KUBECONFIG", "json.dumps(KUBECONFIG)", "__import__('yaml').safe_dump(KUBECONFIG)"]
)
def test_a_kubeconfig_that_the_program_leaves_in_clear_is_encrypted(cloud, home, caplog, capfd, exported):
    caplog.set_level("DEBUG", "mayfly")
    run = start(
        cloud, f"note('cluster', str({exported}))\npulumi.export('config', {exported})", kubeconfig_output="config"
    )

    cluster = run.provision()

    assert target_of(cluster.placement).access(cluster).kubeconfig()["users"][0]["user"] == USER
    stored = (path for path in home.rglob("*") if path.is_file() and "unpacked-programs" not in path.parts)
    assert [path for path in stored if TOKEN.encode() in path.read_bytes()] == []
    assert TOKEN not in caplog.text + str(capfd.readouterr())
    assert "is encrypted now" in caplog.text
    run.destroy()
    assert_nothing_is_left(cloud, home)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("made.id.apply(lambda _: 1 / 0)", "division by zero"),
        ("note('no/such/folder')", "No such file or directory"),
        ("raise SystemExit('no region')", "main.py exited with: no region"),
        ("pulumi.export('endpoint', 'here')", "exports no `kubeconfig`. It exports endpoint."),
        ("pulumi.export('kubeconfig', '/home/me/.kube/config')", "output `kubeconfig` is not a kubeconfig"),
    ],
)
def test_a_program_that_fails_is_destroyed_and_says_why(cloud, home, code, said):
    run = start(cloud, f"made = note('network')\n{code}")

    with pytest.raises(ProvisionError, match=said):
        run.provision()
    run.destroy()

    assert run.states == ["gone"]
    assert_nothing_is_left(cloud, home)


@pytest.mark.parametrize("victim", ["the CLI", "the plugin"])
def test_an_interrupted_create_stays_open_until_a_person_confirms(cloud, home, mayfly, victim):
    run = start(cloud, f"note('network').id.apply(lambda _: note('slow'))\n{EXPORT}")
    assert "no destroy of" in mayfly("down", run.name, "--confirm-gone", code=2)
    killed_in_the_create(run, cloud, victim)

    with pytest.raises(UnconfirmedError, match=r"(?s)may exist: notes:index:Note slow\..*--confirm-gone"):
        run.destroy()

    assert resources_in(cloud) == ["slow"]
    assert "notes:index:Note slow" in " ".join(mayfly("down", run.name, code=1).split())
    assert [each.action for each in sweep()] == ["problem"]
    (cloud / "slow").unlink()
    mayfly("down", run.name, "--confirm-gone")
    assert run.lease.closed
    assert_nothing_is_left(cloud, home)
    assert sweep() == []


def test_a_check_confirms_in_place_of_a_person(cloud, home):
    check = "import os, sys\nif os.path.exists(%r):\n    sys.exit('still there: ' + os.environ['MAYFLY_PENDING'])"
    (cloud.parent / "check.py").write_text(check % str(cloud / "slow"))
    run = start(cloud, f"note('slow')\n{EXPORT}", check="check.py")
    (cloud.parent / "check.py").unlink()
    killed_in_the_create(run, cloud, "the CLI")

    with pytest.raises(LeakError, match=r'exited with code 1.\nstill there: \["notes:index:Note slow"\]'):
        run.destroy()
    (cloud / "slow").unlink()
    run.destroy()

    assert_nothing_is_left(cloud, home)
    (cloud / "slow").touch()
    assert [each.action for each in sweep() if "still there" in each.reason] == ["problem"], "it has appeared late"


def test_callbacks_run_in_the_programs_folder_and_a_workers_own_settings_hide_no_stack(cloud, home, monkeypatch):
    monkeypatch.setenv("PULUMI_DIY_BACKEND_GZIP", "true")
    project = {"Pulumi.yaml": "name: infra\nruntime: python", "template.json": json.dumps(KUBECONFIG), "late.py": ""}
    project["__main__.py"] = """
from shared import *
def render(_):
    import late
    return open("template.json").read()
pulumi.export("kubeconfig", note("nodes").id.apply(render))
"""
    for name, text in project.items():
        (cloud.parent / "infra" / name).write_text(text)
    run, here = start(cloud, "", program="infra"), Path.cwd()

    run.provision()

    assert (resources_in(cloud), Path.cwd()) == (["nodes"], here)
    run.destroy()
    assert_nothing_is_left(cloud, home)


def test_a_cluster_that_the_program_only_looks_up_is_left_without_the_runs_pods(tmp_path):
    with shared_cluster(tmp_path) as cluster:
        exported = f"pulumi.Output.secret(open({cluster.placement['kubeconfig']!r}).read())"
        (tmp_path / "lookup.py").write_text(f"import pulumi\npulumi.export('kubeconfig', {exported})")
        placement = {"target": "pulumi", "program": "lookup.py"}
        with BareRun(tmp_path, run="true", image="python:3.13-slim", placements=[placement]) as run:
            run.provision()
            namespace = f"/api/v1/namespaces/{run.lease.ready_cluster.name}"
            assert cluster.api.items(f"{namespace}/pods")

        assert cluster.api.find(namespace) is None


def test_a_resource_that_cannot_be_deleted_keeps_the_run_open_and_no_other_alive(cloud, home):
    run = start(cloud, f"note('stuck'), note('nodes')\n{EXPORT}")
    run.provision()
    (cloud / "stuck").unlink()
    (cloud / "stuck").mkdir()

    with pytest.raises(LeakError, match=r"has not deleted these resources of \S+: notes:index:Note stuck\."):
        run.destroy()

    assert (resources_in(cloud), run.states) == (["stuck"], ["ready"])
    (cloud / "stuck").rmdir()
    run.destroy()
    assert_nothing_is_left(cloud, home)


def test_a_dynamic_provider_finds_its_own_modules_on_a_machine_that_never_ran_it(cloud, home):
    (cloud.parent / "infra/files.py").write_text("from pathlib import Path\ndef at(name): return Path(name)")
    code = f"""
import files
from pulumi import dynamic
class Files(dynamic.ResourceProvider):
    def create(self, props):
        files.at(props["path"]).touch()
        return dynamic.CreateResult(props["path"], {{}})
    def delete(self, path, _):
        files.at(path).unlink()
class File(dynamic.Resource):
    pass
File(Files(), "nodes", {{"path": "{cloud}/nodes"}})
{EXPORT}
"""
    run = start(cloud, code)
    run.provision()
    assert resources_in(cloud) == ["nodes"]
    for folder in (cloud.parent / "infra", home / "unpacked-programs"):
        shutil.rmtree(folder)

    run.destroy()

    assert_nothing_is_left(cloud, home)


def test_a_lost_stack_is_no_proof(cloud, home):
    run = start(cloud, f"note('nodes')\n{EXPORT}")
    run.provision()
    shutil.rmtree(home / "pulumi/state")

    with pytest.raises(UnconfirmedError, match="is lost"):
        run.destroy()


def test_the_reaper_destroys_the_stack_of_a_run_whose_lease_is_lost(cloud, home):
    run = start(cloud, f"note('nodes')\n{EXPORT}")
    cluster = run.provision()
    (home / f"leases/open/{run.name}.json").unlink()

    assert [each.action for each in sweep(clock=ClockAfter(cluster.limits.deadline))] == ["ended"]
    assert_nothing_is_left(cloud, home)


def test_a_project_makes_a_cluster_that_trains_through_its_exec_plugin(tmp_path, monkeypatch, home):
    needs_local_clusters()
    with Google(tmp_path / "google", kubernetes=True) as google:
        use(google, "unused", monkeypatch)
        monkeypatch.setenv("AIRFLOW_CONN_OWN_CLOUD", json.dumps(connection_to(google)))
        keys = {"run": "echo $NODE_RANK > $MAYFLY_OUTPUT_DIR/$NODE_RANK", "image": "python:3.13-slim", "num_nodes": 2}
        with BareRun(tmp_path, placements=[ON_ITS_CLOUD | {"usd_per_hour": 12}], max_cost=12, **keys) as run:
            run.launch()
            google.expire_tokens()

            assert run.finish() is None
        assert (run.stored("artifacts/1"), google.inventory()) == ("1\n", [])
        assert run.lease.clusters[0].limits.cap == "max_cost ($12.00)"


def own_copy(mayfly, folder, placement, addition):
    """Returns the placement with a copy of its program, which also runs the addition."""
    target = placement["target"]
    assert f"program: ../pulumi_programs/{target}.py" in mayfly("init", "--program", target)
    path = folder / f"include/pulumi_programs/{target}.py"
    shutil.copy(folder / "infra/shared.py", path.parent)
    text = path.read_text().replace("def program(", "def original(")
    path.write_text(f"{text}\n\nfrom shared import note\n\ndef program(**inputs):\n    {addition}\n")
    return placement | {"program": str(path)}


@pytest.mark.parametrize("placement", [GKE, AKS, AZUREML], ids=lambda each: each["target"])
def test_another_machines_reaper_destroys_all_that_a_changed_program_created(
    cloud, mayfly, tmp_path, monkeypatch, request, placement
):
    provider = request.getfixturevalue("google" if placement is GKE else "azure")
    lasting = add_workspace(provider) if placement is AZUREML else []
    own = own_copy(mayfly, tmp_path, placement, "original(**inputs), note('extra')")
    with emulator("az", tmp_path / "az") as store:
        for name in ("BUCKET", "MAYFLY_STATE"):
            monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps(store.connection))
        monkeypatch.setenv("MAYFLY_STATE", f"{store.url}/state")
        monkeypatch.setenv("MAYFLY_SILENCE", "1s")
        run = Run(tmp_path, placements=[own], storage=store.url, storage_conn_id="bucket")
        shutil.rmtree(tmp_path / "include")
        run.provision()
        assert (resources_in(cloud), provider.inventory() != lasting) == (["extra"], True)

        wait_for(lambda: "Ended: 1" in mayfly("reap", MAYFLY_HOME=str(tmp_path / "elsewhere")), "the run's silence")

        assert (resources_in(cloud), provider.inventory(), OwnStack.all(pytest.fail)) == ([], lasting, [])


@pytest.fixture
def on_gke(cloud, google, mayfly, tmp_path):
    def start(addition):
        return Run(tmp_path, placements=[own_copy(mayfly, tmp_path, GKE, addition)], storage="gs://models")

    return start


def test_a_changed_program_that_renames_the_cluster_is_destroyed(on_gke, google):
    run = on_gke("original(**inputs | {'name': 'mine'})")

    with pytest.raises(ProvisionError, match="must use its argument `name`"):
        run.provision()
    run.destroy()

    assert (len(created(google, "Cluster")), google.inventory()) == (1, [])


def test_only_what_the_target_cannot_look_for_awaits_a_person(on_gke, google, cloud):
    run = on_gke("original(**inputs), note('slow')")
    google.fail("stuck-create")
    (cloud / "slow.hold").touch()

    def kill():
        wait_for(lambda: google.operations and (cloud / "slow.busy").exists(), "both creates")
        next(each for each in psutil.Process().children() if each.name() == "pulumi").kill()

    threading.Thread(target=kill).start()
    with pytest.raises(ProvisionError):
        run.provision()
    google.heal()

    with pytest.raises(UnconfirmedError, match=r"may exist: notes:index:Note slow\. "):
        run.destroy()
    assert google.inventory() == []


def test_the_extras_of_a_cluster_whose_lease_is_lost_are_destroyed_too(on_gke, google, cloud, home, mayfly):
    run = on_gke("original(**inputs), note('extra')")
    cluster = run.provision()
    (home / f"leases/open/{run.name}.json").unlink()

    (cloud / "extra").unlink()
    (cloud / "extra").mkdir()

    assert [each.action for each in sweep(clock=ClockAfter(cluster.limits.deadline))] == ["problem"]
    assert google.inventory() == []
    mayfly("down", run.name, "--confirm-gone")
    (cloud / "extra").rmdir()
    assert [each.action for each in sweep()] == ["ended"]
    assert_nothing_is_left(cloud, home)


@pytest.mark.parametrize(
    ("placement", "files", "said"),
    [
        ({"target": "pulumi"}, {}, "`program` is missing"),
        ({"target": "pulumi", "program": "gone.py"}, {}, r"there is no \S+gone.py. The path is relative"),
        ({"target": "pulumi", "program": "infra"}, {"infra/a.py": ""}, "has no Pulumi.yaml"),
        ({"target": "pulumi", "program": "a.py"}, {"a.py": "import b", "b.py": "\nif"}, r"b\.py:2: invalid syntax"),
        ({"target": "pulumi", "program": "a.py", "check": "c.sh"}, {"a.py": "", "c.sh": ""}, "cannot be run"),
        (
            {"target": "pulumi", "program": "p"},
            {"p/Pulumi.yaml": "name: p", "p/x": "0" * 11_000_000},
            "largest file is x",
        ),
        (GKE | {"program": "a.py"}, {"a.py": "import pulumi"}, "must define a function `program`"),
        (GKE | {"program": "p"}, {"p/Pulumi.yaml": "name: p"}, "A Pulumi project takes `target: pulumi`"),
        (GKE | {"check": "a.py"}, {"a.py": ""}, "there is none"),
    ],
    ids=[
        "none",
        "missing",
        "no project",
        "syntax",
        "check",
        "large",
        "no function",
        "a project on gke",
        "only a check",
    ],
)
def test_a_bad_program_is_refused_before_anything_exists(google, tmp_path, placement, files, said):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    with pytest.raises(BadInputError, match=said):
        Run(tmp_path, placements=[placement], **{"storage": "gs://models"} if "zone" in placement else {})
