"""The pools and prices that a job's steps get on a cloud."""

import json

import pytest
import yaml

from mayfly import catalog
from mayfly.errors import BadInputError
from mayfly.planning.candidates import candidates_of
from mayfly.planning.steps import cluster_for_steps
from mayfly.planning.validation import load_job
from tests.support.clouds import AKS, AZUREML, GKE

pytestmark = pytest.mark.unit

STEPS = [
    {"name": "prepare", "accelerators": "none"},
    {"name": "train", "num_nodes": 2, "matrix": {"LR": [1, 2, 3], "WARMUP": [0, 100]}, "max_parallel": 2},
    {"name": "evaluate", "accelerators": "L4:1"},
    {"name": "export", "disk_size": "1TB"},
]
USUAL = {"run": "true", "accelerators": "A100:8", "storage": "gs://models", "placements": [GKE], "steps": STEPS}


@pytest.fixture
def write(tmp_path):
    def write(**keys):
        (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(USUAL | keys))
        return path

    return write


def clusters_of(path):
    job = load_job(path)
    return [cluster_for_steps("name", job, each) for each in candidates_of(job).placements]


def machines_of(cluster):
    return [each.placement.options["instance_type"] for each in cluster.steps.values()]


def price_of(instance_type):
    return next(each.usd_per_hour for each in catalog.machines("gke") if each.instance_type == instance_type)


def test_plan_shows_the_trials_and_the_price_of_the_widest_moment(write, plan):
    base = 0.10 + price_of("e2-standard-4")

    shown = json.loads(plan(write(), "--json"))

    [placement] = shown["placements"]
    assert (shown["trials"], [each["nodes"] for each in placement["steps"]]) == (6, [1, 4, 1, 1])
    assert placement["usd_per_hour"] == pytest.approx(base + 4 * price_of("a2-highgpu-8g"), abs=1e-3)
    assert placement["usd_per_hour_between_steps"] == pytest.approx(base, abs=1e-3)
    text = plan(write())
    assert "6 over LR, WARMUP, 2 at a time" in text
    assert f"${placement['usd_per_hour']:,.2f} an hour at the widest moment" in text


def test_steps_on_one_kind_of_machine_share_a_pool(write):
    [cluster] = clusters_of(write())

    assert cluster.training_pools == [["prepare"], ["train", "export"], ["evaluate"]]


def test_a_placements_machine_is_for_the_steps_that_take_the_jobs_accelerators(write):
    own = GKE | {"accelerators": "A100-80GB:8", "instance_type": "a2-ultragpu-8g", "flex_start": True}

    [cluster, cpus] = clusters_of(write(placements=[own, GKE | {"accelerators": "none"}]))

    assert machines_of(cluster)[1:] == ["a2-ultragpu-8g", "g2-standard-8", "a2-ultragpu-8g"]
    assert ["flex_start" in each.placement.options for each in cluster.steps.values()] == [False, True, True, True]
    assert (len(cluster.training_pools), len(cpus.training_pools)) == (4, 1)  # a queue is for one size of gang


def test_a_step_can_decline_accelerators_that_only_the_placement_names(write):
    steps = [{"name": "prepare", "accelerators": "none"}, {"name": "train"}]

    [cluster] = clusters_of(write(accelerators="none", steps=steps, placements=[GKE | {"accelerators": "L4:1"}]))

    assert [each.startswith("g2-") for each in machines_of(cluster)] == [False, True]


def test_each_choice_at_the_top_level_is_a_cluster_to_try(write):
    clusters = clusters_of(write(accelerators=["A100:8", "A100-80GB:8"]))

    assert [machines_of(each)[1:3] for each in clusters] == [
        [x, "g2-standard-8"] for x in ("a2-highgpu-8g", "a2-ultragpu-8g")
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"placements": [GKE | {"max_nodes": 3}]}, "with 2 trials at once, the job needs 4 nodes"),
        ({"placements": [GKE | {"min_nodes": 1}]}, "empty while nothing needs them"),
        ({"placements": [AKS], "accelerators": "T4"}, "in the step `evaluate`, aks has no L4"),
        ({"placements": [AZUREML], "accelerators": "T4", "storage": "az://a1b/models"}, "azureml has no L4"),
        ({"placements": [GKE | {"reservation": "r"}], "steps": STEPS[::2]}, "every step names its own"),
        ({"max_cost": 20}, "Raise it well above"),
    ],
)
def test_what_one_cluster_cannot_give_is_refused(write, keys, words):
    with pytest.raises(BadInputError, match=words):
        load_job(write(**keys))
