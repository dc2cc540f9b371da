"""From a job file to machines and prices, offline."""

import re
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mayfly import catalog, names
from mayfly.errors import BadInputError
from mayfly.job import Job, Placement, job_files_in
from mayfly.lifecycle.cluster.create import cluster_spec
from mayfly.lifecycle.run.start import new_lease
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.targets.aks.plan import AksPlan
from mayfly.targets.gke.plan import GkePlan
from mayfly.targets.registry import plan_of, target_of
from tests.support import CHECKOUT, labels_of

pytestmark = pytest.mark.unit

GKE = "storage: gs://models\nplacements:\n- target: gke\n  zone: us-central1-a\n"
AKS = "storage: az://acme/models\nplacements:\n- target: aks\n  region: eastus\n"
AZUREML = "storage: az://acme/models\nplacements: [{target: azureml, resource_group: ml, workspace: research}]\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *arguments):
        (tmp_path / "job.yaml").write_text(f"run: x\n{text}")
        return load_job(tmp_path / "job.yaml", *arguments)

    return load


def ask(job, question):
    [placement] = job.placements
    return getattr(plan_of(job.at(placement), placement), question)()


@pytest.mark.parametrize(
    ("text", "machine", "size"),
    [
        (GKE, "e2-standard-8", "1 x CPU"),
        (GKE + "accelerators: t4:2", "n1-standard-16", "1 x T4:2"),
        (GKE + "accelerators: a100-80gb:8", "a2-ultragpu-8g", "1 x A100-80GB:8"),
        (GKE + "accelerators: Tpu", "ct6e-standard-1t", "1 x TPU-V6E:1"),
        (GKE + "  instance_type: g2-standard-24", "g2-standard-24", "1 x L4:2"),
        (GKE + "  instance_type: n1-standard-8", "n1-standard-8", "1 x CPU"),
        (GKE + "  instance_type: a3-highgpu-8g\naccelerators: H100:4", "a3-highgpu-8g", "1 x H100:4"),
        (GKE + "  accelerators: L4\naccelerators: A10", "g2-standard-8", "1 x L4:1"),
        (GKE + "  accelerators: none\naccelerators: A10", "e2-standard-8", "1 x CPU"),
        (GKE + "accelerators: None", "e2-standard-8", "1 x CPU"),
        (GKE + "cpus: 7", "e2-standard-8", "1 x CPU"),
        (GKE + "cpus: 8", "e2-standard-16", "1 x CPU"),
        (GKE + "memory: 100GB\naccelerators: L4", "g2-standard-32", "1 x L4:1"),
        (GKE + "  instance_type: c4-highmem-96\nmemory: 700GB", "c4-highmem-96", "1 x CPU"),
        (AZUREML + "cpus: 8\nmemory: 32GB", "Standard_D8ds_v4", "1 x CPU"),
        (AZUREML + "memory: 33GB", "Standard_D16ds_v4", "1 x CPU"),
        (AKS, "Standard_D8s_v5", "1 x CPU"),
        (AKS + "accelerators: a10", "Standard_NV36ads_A10_v5", "1 x A10:1"),
        (AKS + "accelerators: h200:8", "Standard_ND96isr_H200_v5", "1 x H200:8"),
        (AKS + "  instance_type: standard_nc8as_t4_v3", "Standard_NC8as_T4_v3", "1 x T4:1"),
        (AKS + "  instance_type: Standard_NC6s_v3\naccelerators: V100", "Standard_NC6s_v3", "1 x V100:1"),
    ],
)
def test_the_catalog_picks_the_machine(load, text, machine, size):
    job = load(text)

    [placement] = job.placements
    assert (placement.options["instance_type"], job.at(placement).size) == (machine, size)
    assert ask(job, "training_pool").machine.instance_type == machine


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        (GKE + "accelerators: A10", 6, "gke has no A10. It has T4, L4, A100, A100-80GB, H100, H200, TPU-V5E"),
        (GKE + "cpus: 13\naccelerators: A100", 6, "a2-highgpu-1g, the largest with A100:1, has 12 cores"),
        (AKS + "  instance_type: Standard_D8s_v5\nmemory: 33GB", 7, "not 33GB. Ask for less, or name Standard_D16s_v5"),
        (AKS + "accelerators: TPU", 6, "aks has no TPU-V6E. It has T4, A10, A100"),
        (AKS + "accelerators: A100", 6, "no machine with A100:1. It has A100:8, A100-80GB:1"),
        (GKE + "accelerators: tpu-v6e-8", 6, "TPU-V6E"),
        (GKE + "  accelerators: L4:3", 6, "placements.accelerators: gke has no machine with L4:3. It has L4:1, L4:2"),
        (GKE + "accelerators: H100", 6, "not sold on demand. Add `use_spot: true` or `flex_start: true`."),
        (GKE + "  instance_type: g2-standard-8\naccelerators: T4", 6, "g2-standard-8 has L4:1, not T4:1"),
        (AKS + "  instance_type: g2-standard-8", 6, "is not a machine type on aks. An example is Standard_"),
        (GKE + "accelerators: TPU:4\nnum_nodes: 3", 7, "has 1, 2, 4, 8, 16, 32, 64 nodes, not 3"),
        (GKE.replace("zone:", "region:"), 5, "is a zone, in the region us-central1. Write `zone: us-central1-a`"),
        (GKE.replace("-a\n", "\n"), 5, "us-central1 is a region. Write `region: us-central1`"),
        (GKE + "  region: europe-west4", 5, "us-central1-a is not in the region europe-west4"),
        (GKE.replace("  zone: us-central1-a\n", ""), 4, "Add `zone: us-central1-a`"),
        (AKS.replace("eastus", "eastus-2"), 5, "is a zone. Write `region: eastus` and `zones: [2]`"),
        (AKS.replace("eastus", "us-east-1"), 5, "not an Azure region"),
        (GKE.replace("gs://models", "models"), 2, "cannot reach a folder of this machine. Name a bucket: gs://"),
        (AKS.partition("\n")[2], 3, "cannot reach a folder"),
        (GKE + "  use_spot: true\n  reservation: ours", 7, "cannot be combined with `use_spot`"),
        (GKE + "  flex_start: true\naccelerators: L4\nmax_duration: 8d", 8, "7 days at most"),
        (GKE + "  instance_type: g2-standard-8\n  accelerators: none", 6, "`accelerators` says none"),
        (GKE + "  max_nodes: 1\nnum_nodes: 2", 6, "the job needs 2 nodes"),
        (GKE + "  kubernetes_version: 1.27", 6, "from 1.29 on"),
        (GKE + "  spot: true", 6, "Did you mean `use_spot`?"),
        (GKE + "  pools:\n  - name: a\n    max_node: 2", 8, "Did you mean `max_nodes`?"),
        (GKE + "  pools:\n  - name: a\n  - name: a", 8, "a pool `a` already"),
        (GKE + "  pools:\n  - name: a\n    accelerators: A10", 8, "gke has no A10"),
        (AKS + "  pools: [{name: my-long-pool-name}]", 6, "up to 12 lower-case letters"),
        (AKS + "disk_size: 4TB", 6, "30GB to 2048GB"),
        (GKE + "labels:\n  Team: Computer Vision", 7, "Write it like `team: computer-vision`"),
        (AKS + "labels: {a/b: c}", 6, "a tag's name on Azure"),
        ("placements: [{target: kubernetes}]\nlabels: {a: b c}", 3, "in Kubernetes a label"),
        ("labels: {mayfly-run: x}", 2, "are Mayfly's own"),
        ("storage: az://models", 2, "names no container"),
        ("storage: s3://My_Bucket", 2, "cannot name a bucket"),
        ("storage: gs:/models", 2, "two slashes"),
        ("storage: https://acme.blob.core.windows.net/models?sig=hunter2", 2, "write it as az://acme/models."),
        ("storage: s3://key:hunter2@models", 2, "Keys go in the connection"),
        ("storage_conn_id: mine", 2, "the storage is a folder"),
        ("registry_auth: me:hunter2", 2, "the id of an Airflow connection"),
        ("disk_size: big", 2, "as in 512MB, 256GB or 1TB"),
        ("max_duration: 6", 2, "Give it a unit"),
        ("pod_config: {tolerations: []}", 2, "`metadata` and `spec`"),
    ],
)
def test_bad_input_is_refused_naming_what_would_work(load, tmp_path, text, line, said):
    with pytest.raises(BadInputError) as refusal:
        load(text)

    assert str(refusal.value).startswith(f"{tmp_path / 'job.yaml'}:{line}: ")
    assert said in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_another_target_is_judged_alone(load):
    assert load(GKE, {"storage": "", "accelerators": "A10"}, "local").placements == [Placement(target="local")]
    with pytest.raises(BadInputError, match=r"--target aks: region: it is required"):
        load(GKE, {}, "aks")


def test_sizes_durations_and_urls_are_read_as_people_type_them(load):
    job = load("disk_size: 1.5 TB\nshm_size: 512Mi\nmax_duration: 1h 30 min\nstorage: GS://models//team/")

    assert (job.disk_size, job.shm_size, job.storage) == ("1536GB", "512MB", "gs://models/team")
    assert job.max_duration == timedelta(minutes=90)
    assert Job.model_validate_json(job.model_dump_json()) == job
    assert load("disk_size: 100").disk_size == "100GB"


def test_the_price_is_the_nodes_the_system_pool_and_the_fee(load):
    prices = {each.instance_type: each for each in catalog.machines("gke")}
    job = load(
        GKE + "  use_spot: true\n  pools: [{name: a, min_nodes: 2, max_nodes: 9}]\nnum_nodes: 3\naccelerators: L4"
    )

    nodes = 3 * prices["g2-standard-8"].spot_usd_per_hour + 2 * prices["e2-standard-8"].usd_per_hour
    assert ask(job, "price_per_hour") == pytest.approx(nodes + prices["e2-standard-4"].usd_per_hour + 0.10)


@pytest.mark.parametrize("keys", ["c4-standard-96", "n1-standard-8", "n1-highmem-8\naccelerators: T4"])
def test_the_row_that_plan_asks_for_prices_that_machine_and_changes_no_other_job(load, home, keys):
    def prices():
        return [ask(load(text), "price_per_hour") for text in (GKE, f"{GKE}accelerators: T4")]

    before, text = prices(), f"{GKE}  instance_type: {keys}"
    row, header = re.findall(r"`(\S+,\S+)`", " ".join(ask(load(text), "notes")))
    (home / "catalog").mkdir()
    (home / "catalog/gke.csv").write_text(f"{header}\n{row.replace('PRICE', '7')}")

    assert ask(load(text), "pools")[1].node_price == 7
    assert prices() == before


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (AKS + "  instance_type: Standard_NC6s_v3", "if Standard_NC6s_v3 has GPUs, name them"),
        (GKE + "  instance_type: a2-highgpu-8g\naccelerators: A100", "uses 1 of the 8 GPUs"),
        (GKE + "  pools: [{name: big, accelerators: 'A100:8'}]", "pods of your own may add to: big"),
    ],
)
def test_plan_tells_of_gpus_that_may_bill_unnoticed(load, text, said):
    assert said in " ".join(ask(load(text), "notes"))


def test_no_price_is_invented(load):
    unknown, spot = load(GKE + "  instance_type: c4-standard-8"), load(AKS + "  use_spot: true\naccelerators: A10")

    assert ask(unknown, "price_per_hour") is None
    assert "no price for c4-standard-8" in " ".join(ask(unknown, "notes"))
    assert "no spot price is known" in " ".join(ask(spot, "notes"))
    assert all(each.price_source and each.usd_per_hour for name in ("gke", "aks") for each in catalog.machines(name))


@pytest.mark.parametrize(("text", "warns"), [(GKE, True), (AKS, True), (GKE + "  accelerators: A100:8\n", False)])
def test_plan_warns_of_h100s_on_several_nodes(load, text, warns):
    assert ("plain TCP" in " ".join(ask(load(text + "accelerators: H100:8\nnum_nodes: 2"), "notes"))) == warns
    assert "plain TCP" not in " ".join(ask(load(text + "accelerators: H100:8"), "notes"))


@pytest.mark.parametrize(
    "content",
    [
        b"instance_type,accelerator,count,usd_per_hour,device\ng2-standard-8,,,0.5,\ng4-standard-48,rtx6000,1,4.5,rtx\n",
        "Instance_Type;accelerator;count;usd_per_hour;device\r\ng2-standard-8;;;0,5\r\n\r\n"
        "g4-standard-48; RTX6000 ;1;4,5;rtx\r\n;;;;".encode("utf-8-sig"),
        b"instance_type,remarks,accelerator,count,usd_per_hour,device\n"
        b'g2-standard-8,"ours, for now",,,0.5\ng4-standard-48,,RTX6000,1,4.5,rtx',
    ],
    ids=["plain", "from a spreadsheet", "with remarks"],
)
def test_the_users_rows_change_prices_and_add_machines(load, home, content):
    (home / "catalog").mkdir()
    (home / "catalog/gke.csv").write_bytes(content)

    changed, added = (ask(load(f"{GKE}accelerators: {name}"), "pools")[1].machine for name in ("L4", "RTX6000"))

    assert (changed.usd_per_hour, changed.device, changed.price_source) == (
        0.5,
        "nvidia-l4",
        str(home / "catalog/gke.csv"),
    )
    assert (added.instance_type, added.usd_per_hour) == ("g4-standard-48", 4.5)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("instance_type,usd_per_hour\na-1,1\nb-1,cheap", "3: usd_per_hour"),
        ("instance_type,usd_per_huor\na-1,1", "2: usd_per_huor"),
        ("instance_type,price\na-1,1", "2: price"),
        ("instance_type\n**a-1**", "2: instance_type"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(load, home, content, said):
    (home / "catalog").mkdir()
    (home / "catalog/gke.csv").write_text(content)

    with pytest.raises(BadInputError, match=f"gke.csv:{said}"):
        load(GKE)


@pytest.mark.parametrize("path", job_files_in(CHECKOUT / "include/jobs"), ids=lambda path: path.stem)
def test_the_example_jobs_are_admitted_and_run_files_that_exist(path):
    job = load_job(path)

    assert all((each.workdir / re.search(r"\w+\.py", each.run)[0]).is_file() for each in job.step_jobs)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(job=st.from_regex(r"\w[\w-]{0,99}", fullmatch=True), one=st.text(), other=st.text())
def test_any_job_and_run_id_give_valid_distinct_names_on_each_cloud(monkeypatch, job, one, other):
    for plan in (GkePlan, AksPlan):  # only their names are wanted here, and no credentials
        found = {
            "project": "acme-ml",
            "registry": "/subscriptions/s/r",
            "identity": "/subscriptions/s/resourceGroups/g/i",
        }
        monkeypatch.setattr(plan, "resolve_account", lambda *_, found=found: found)
    placements = [Placement(target="gke", zone="us-central1-a"), Placement(target="aks", region="eastus")]
    described = Job(name=job, run="x", storage="gs://models", placements=placements[:1] * 2)
    made = []
    for run_id in {one, other}:
        run = f"{names.run_name(job, run_id, now())}-r999"
        on_gke = new_lease(described, run, RunKey(job, run_id))
        on_aks = new_lease(
            described.model_copy(update={"storage": "az://acme/models", "placements": placements[1:]}),
            run,
            RunKey(job, run_id),
        )
        gke = [program_inputs(on_gke, each) for each in on_gke.clusters]
        aks = program_inputs(on_aks, on_aks.clusters[0])
        made += [each["name"] for each in gke] + [aks["node_resource_group"], aks["registry_grant"]["name"]]
        # One pattern within GKE's rule, a namespace's, and Azure's for a cluster, a DNS prefix and a group.
        assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,38}[a-z0-9]", each["name"]) for each in (*gke, aks))
        assert re.fullmatch(r"[a-z0-9-]{1,63}", aks["node_resource_group"])
        for pair in labels_of(on_gke).items():  # within Google's rule and Kubernetes'
            assert all(re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text) for text in pair)

    assert len(set(made)) == len(made)


def test_two_installations_never_pick_one_name():
    assert names.cluster_name("one", "job", "run", 0) != names.cluster_name("other", "job", "run", 0)


def program_inputs(lease, cluster):
    return target_of(cluster.placement).program(cluster).inputs(cluster_spec(lease, cluster, lease.deadline))
