"""A choice of accelerators, the order of what a run tries, and the keys of private networks: all offline."""

import json
import re

import pytest

from mayfly.cluster import Cluster
from mayfly.errors import BadInputError
from mayfly.job import Placement
from mayfly.lease import Lease
from mayfly.lifecycle.step.lookup import gang_spec
from mayfly.planning.candidates import candidates_of
from mayfly.planning.validation import load_job
from mayfly.state.scan_scopes import Recheck
from mayfly.targets.aks import network as aks_network
from mayfly.targets.aks.options import AksOptions
from mayfly.targets.gke.options import GkeOptions
from mayfly.targets.registry import plan_of, target_of
from tests.support import make_lease

pytestmark = pytest.mark.unit

GKE = "storage: gs://models\nplacements:\n- target: gke\n  zone: us-central1-a\n"
AKS = "storage: az://acme/models\nplacements:\n- target: aks\n  region: eastus\n"
BOTH = GKE + "- {target: aks, region: eastus}\n"
HOSTS = "projects/acme-net/regions/us-central1/subnetworks/ml"


@pytest.fixture
def load(tmp_path):
    def load(text, *arguments):
        (tmp_path / "job.yaml").write_text(f"run: x\n{text}")
        return load_job(tmp_path / "job.yaml", *arguments)

    return load


def machines(job):
    return [each.options.get("instance_type") or job.at(each).size for each in candidates_of(job).placements]


@pytest.mark.parametrize(
    "typed",
    [
        "[L4:2, T4:4]",
        "[l4: 2, t4: 4]",
        "{L4:2, T4:4}",
        "{L4: 2, T4: 4}",
        "\n- L4:2\n- T4:4\n- l4:2",
        "L4:2, T4:4",
        """'["L4:2", "T4:4"]'""",
    ],
)
def test_a_choice_is_read_as_people_type_it(load, typed):
    job = load(f"{GKE}accelerators: {typed}")

    assert machines(job) == ["g2-standard-24", "n1-standard-32"]
    assert load(GKE, {"accelerators": str(job.accelerators)}) == job
    assert load(f"{GKE}accelerators: {job.accelerators.model_dump_json()}") == job


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            BOTH + "accelerators: [A10, L4, T4]",
            "g2-standard-8 n1-standard-8 Standard_NV36ads_A10_v5 Standard_NC4as_T4_v3",
        ),
        (
            BOTH + "accelerators: [A10, L4, T4]\norder: cheapest",
            "Standard_NC4as_T4_v3 n1-standard-8 g2-standard-8 Standard_NV36ads_A10_v5",
        ),
        (BOTH + "accelerators: [T4, L4]\ncpus: 12+", "n1-standard-16 g2-standard-16 Standard_NC16as_T4_v3"),
        (BOTH + "accelerators: [H100, A10]", "Standard_NC40ads_H100_v5 Standard_NV36ads_A10_v5"),
        (GKE + "  accelerators: [A100, A100-40GB, T4]\naccelerators: H100:8", "a2-highgpu-1g n1-standard-8"),
        (GKE + "accelerators: A100\ncpus: 12\nmemory: 85GB", "a2-highgpu-1g"),
        (
            GKE + "  instance_type: c4-standard-8\n- {target: gke, zone: us-east1-b}\norder: cheapest",
            "e2-standard-8 c4-standard-8",
        ),
    ],
)
def test_each_choice_is_tried_at_each_placement_that_has_it(load, text, expected):
    assert machines(load(text)) == expected.split()


def test_a_cluster_of_ones_own_is_asked_once_for_each_number_of_devices(load):
    job = load("placements: [{target: kubernetes}]\naccelerators: [H100:8, A100:8, L4:4]")

    assert machines(job) == ["1 x H100:8", "1 x L4:4"]


def test_a_run_that_is_narrowed_down_needs_only_one_of_the_choices(load):
    text = BOTH + "accelerators: [A10, L4]"

    assert machines(load(text, {"placement": "aks"})) == ["Standard_NV36ads_A10_v5"]
    with pytest.raises(BadInputError, match="no placement can run L4:1: aks has no L4"):
        load(text, {"accelerators": "L4, TPU"}, "aks")


def test_plan_shows_the_list_and_what_is_left_out_of_it(plan, load, tmp_path):
    load(BOTH + "accelerators: [H100:8, A100-80GB:8, L4:8]\norder: cheapest")

    said = plan("job.yaml")

    assert re.findall(r"\d\. 1 x (\S+) on (\w+).* an hour(, on the same cluster)?", said) == [
        ("L4:8", "gke", ""),
        ("A100-80GB:8", "aks", ""),
        ("A100-80GB:8", "gke", ""),
        ("H100:8", "gke", ", on the same cluster"),
        ("H100:8", "aks", ""),
    ]
    assert "L4:8 on aks: aks has no L4" in said


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        (BOTH + "accelerators: [L4, B200:8]", 7, "no placement can run B200:8: gke has no B200. It has T4, L4"),
        (GKE + "  accelerators: [L4, A10]", 6, "placements.accelerators: no placement can run A10:1"),
        (GKE + "accelerators: [L4, T4]\ncpus: 500", 7, "g2-standard-32, the largest with L4:1, has 32 cores"),
        (GKE + "cpus: 500", 6, "n2-standard-64, the largest without accelerators, has 64 cores"),
        (GKE + "accelerators: [L4, none]", 6, "add a placement with `accelerators: none`"),
        (GKE + "accelerators: []", 6, "or a choice, as in"),
        (GKE + "accelerators: A100,H100:8", 6, "give each kind its own count"),
        (GKE + "  pools: [{name: a, accelerators: [L4, T4]}]", 6, "a pool has one kind"),
        (GKE.replace("  zone: us-central1-a\n", "") + "accelerators: [L4, T4]", 4, "Add `zone"),
        (GKE + "order: price", 6, "write `cheapest`"),
        (GKE + "  authorized_networks: [10.0.0.0/33]", 6, "is not an address range"),
        (GKE + "  authorized_networks: [34.1.2.3/24]", 6, "Write 34.1.2.0/24 or 34.1.2.3/32"),
        (GKE + "  authorized_networks: ['2001:db8::/32']", 6, "only IPv4"),
        (GKE + "  authorized_networks: 10.0.0.0/8", 6, "`private_endpoint: true`"),
        (GKE + "  authorized_networks: [0.0.0.0/0]\n  private_endpoint: true", 6, "0.0.0.0/0 is public"),
        (GKE + "  private_nodes: false\n  private_endpoint: true", 6, "needs private nodes"),
        (GKE + "  subnetwork: 10.0.0.0/20", 6, "projects/HOST/regions/REGION/subnetworks/NAME"),
        (GKE + f"  subnetwork: {HOSTS.replace('central', 'east')}", 6, "it is in us-east1"),
        (GKE + f"  subnetwork: {HOSTS}\n  project: acme-ml", 6, "`pods_range`"),
        (GKE + "  pods_range: 10.4.0.0/14", 6, "among its secondary ranges"),
        (GKE + "  image_mirror: https://me:hunter2@mirror.example", 6, "a registry's host"),
        (GKE + "  kubernetes_version: 1.34\n  long_spot_notice: true", 6, "1.35 or later"),
        (AKS + "  subnet: nodes", 6, "RESOURCE_GROUP/NETWORK/SUBNET"),
        (AKS + "  private_cluster: true", 6, "Name a `subnet`"),
        (AKS + "  authorized_networks: [10.1.0.0/16]", 6, "only public ranges"),
        (AKS + "  authorized_networks: [1.2.3.4]\n  subnet: a/b/c\n  private_cluster: true", 6, "Keep one"),
        (AKS + "  outbound_type: userDefinedRouting", 6, "Name its `subnet`"),
        (AKS + "  outbound_type: firewall", 6, "'user_defined_routing'"),
        (AKS + "  authorized_networks: [1.2.3.4]\n  outbound_type: nat_gateway", 6, "Name a `subnet` that has one"),
        (GKE + "accelerators: [H100:8, L4:8]\nmax_cost: 1", 7, "max_cost: no placement can run"),
        (GKE + "  authorized_networks: []", 6, "would admit every address"),
        (GKE + "  authorized_networks: {a: b}", 6, "give a list of ranges"),
        (GKE + "  private_cluster: true", 6, "Did you mean `private_endpoint`"),
        (AKS + "  service_cidr: 169.254.0.0/16", 6, "which AKS uses itself"),
        (AKS + "  pod_cidr: 10.224.0.0/16", 6, "which AKS uses itself"),
        (AKS + "  tier: paid", 6, "'standard'"),
        (AKS + "  pod_cidr: 10.0.0.0/16\n  service_cidr: 10.0.8.0/24", 6, "overlaps `service_cidr`"),
    ],
)
def test_bad_input_is_refused_with_what_is_on_offer(load, tmp_path, text, line, said):
    with pytest.raises(BadInputError) as refusal:
        load(text)

    assert str(refusal.value).startswith(f"{tmp_path / 'job.yaml'}:{line}: ")
    assert said in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def ask(job, question):
    [placement] = job.placements
    return getattr(plan_of(job.at(placement), placement), question)()


def test_one_setting_moves_all_of_mayflys_images_and_none_of_the_users(load, monkeypatch):
    monkeypatch.setenv("MAYFLY_IMAGE_MIRROR", "acme.azurecr.io/hub/")

    images = ask(load(AKS + "accelerators: T4"), "own_images")
    own = ask(load(GKE + "  image_mirror: gcr.io/acme\nimage: python:3.11"), "own_images")

    paths = ["library/python", "rclone/rclone", "library/busybox", "nvidia/k8s-device-plugin", "pytorch/pytorch"]
    assert [each.partition(":")[0] for each in images] == [f"acme.azurecr.io/hub/{path}" for path in paths]
    assert [each.partition(":")[0] for each in own] == [f"gcr.io/acme/{path}" for path in paths[:3]]


@pytest.mark.parametrize(
    ("text", "gb"),
    [
        (GKE + "disk_size: 100GB", 75),
        (GKE + "accelerators: A100-80GB\ndisk_size: 1TB", 268),
        (GKE + "accelerators: H100:8", 5050),
        (AKS + "disk_size: 100GB", 45),
        (AKS + "disk_size: 30GB", 14),
    ],
)
def test_the_room_for_copies_is_that_of_the_disk_that_the_pods_get(load, text, gb):
    assert ask(load(text), "room_for_copies")[0] // 2**30 == gb


def test_the_price_has_each_zones_system_node_and_the_tiers_fee(load):
    regional = GKE.replace("zone: us-central1-a", "region: us-central1\n  zones: [us-central1-a, us-central1-b]")

    def more(text, than):
        return ask(load(text), "price_per_hour") - ask(load(than), "price_per_hour")

    assert more(regional, GKE) == pytest.approx(0.134)
    assert more(AKS + "  tier: Standard", AKS) == pytest.approx(0.10)


@pytest.mark.parametrize(("kind", "warns"), [("authorized_user", True), ("service_account", False)])
def test_plan_warns_of_a_persons_login(load, tmp_path, monkeypatch, kind, warns):
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    (tmp_path / "application_default_credentials.json").write_text(json.dumps({"type": kind}))

    assert ("a person's login" in " ".join(ask(load(GKE), "notes"))) == warns


def test_azure_ml_warns_that_infiniband_needs_a_library(load):
    text = "storage: az://acme/models\nplacements: [{target: azureml}]\naccelerators: H100:8\n"

    assert ["libibverbs1" in " ".join(ask(load(f"{text}num_nodes: {n}"), "notes")) for n in (1, 2)] == [False, True]


def test_a_cluster_that_may_exist_is_stored_without_the_keys_that_would_stop_an_older_reaper():
    lease, placement = make_lease(), Placement(target="aks", region="eastus", subnet="a/b/c", private_cluster=True)
    lease.clusters = [Cluster(name=state, placement=placement, state=state) for state in ("ready", "planned")]
    note = Recheck(run=lease.run, cluster=lease.clusters[0], until=lease.deadline)

    ready, planned = json.loads(lease.to_json())["clusters"]

    assert (
        ready["placement"]
        == json.loads(note.to_json())["cluster"]["placement"]
        == {"target": "aks", "region": "eastus"}
    )
    assert planned["placement"] == placement.model_dump()
    assert (Lease.parse(lease.to_json(), "here"), Recheck.parse(note.to_json(), "here")) == (lease, note)


def test_googles_short_paths_name_a_network_of_the_clusters_project(load):
    [placement] = load(f"{GKE}  network: global/networks/a\n  subnetwork: regions/us-central1/subnetworks/b").placements

    assert GkeOptions(**placement.options).network_paths == ("a", "b")


@pytest.mark.parametrize(
    ("named", "ranges"),
    [
        ({"pod_cidr": "10.0.0.0/10"}, ["10.0.0.0/10", "172.29.0.0/16"]),
        ({"service_cidr": "10.244.0.0/16"}, ["192.168.0.0/16", "10.244.0.0/16"]),
    ],
)
def test_one_named_range_of_aks_moves_the_other_out_of_its_way(load, named, ranges):
    [placement] = load(AKS + "  {}: {}".format(*next(iter(named.items())))).placements

    inputs = aks_network.program_inputs(AksOptions(**placement.options), {})

    assert [inputs["pod_cidr"], inputs["service_cidr"]] == ranges


def test_a_choice_that_misses_a_minimum_or_repeats_a_machine_is_left_out_with_its_reason(load):
    small = candidates_of(load(f"{GKE}accelerators: [A100, L4]\ncpus: 24"))
    same = candidates_of(load(f"{GKE}  instance_type: g2-new-8\naccelerators: [L4, T4]"))

    assert [len(each.placements) for each in (small, same)] == [1, 1]
    assert "a2-highgpu-1g, the largest with A100:1, has 12 cores" in small.passed_over[0]
    assert same.passed_over[0].startswith("T4:1 on gke: it would get the same nodes")


def test_plan_shows_the_network_and_shares_no_cluster_under_a_reservation(plan, load):
    load(f"{GKE}  reservation: ours\n  authorized_networks: [1.2.3.4, 5.6.7.0/24]\naccelerators: [L4, T4]")

    first, second = json.loads(plan("job.yaml", "--json"))["placements"]

    assert "  authorized_networks: 1.2.3.4/32, 5.6.7.0/24" in first["resources"]
    assert not second["shares_a_cluster"]


@pytest.mark.parametrize(
    ("keys", "seconds"), [("", "10"), ("  long_spot_notice: true\nstop_grace: 5m", "80"), ("stop_grace: 5s", "5")]
)
def test_a_script_on_a_spot_node_of_gke_leaves_the_upload_a_part_of_the_notice(load, keys, seconds):
    job = load(f"{GKE}  use_spot: true\n{keys}")
    cluster = Cluster(name="c", placement=job.placements[0])

    spec = gang_spec(make_lease().model_copy(update={"job": job}), cluster)
    support = target_of(cluster.placement).access(cluster).pod_options(spec)

    assert support.train_env["MAYFLY_SPOT_GRACE"] == seconds
