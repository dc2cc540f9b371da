import pytest
from airflow.sdk.definitions.param import ParamsDict

from mayfly.airflow.params import params_of, request_from
from mayfly.errors import BadInputError
from mayfly.planning.validation import load_job

pytestmark = pytest.mark.unit

JOB = """
run: x
envs: {LR: 3e-4, EMPTY: ""}
accelerators: T4:1
storage: gs://models
max_cost: 40
placements:
  - {target: gke, zone: us-central1-a, use_spot: true}
  - {target: gke, zone: us-central1-b}
  - {target: aks, region: eastus, use_spot: true}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


def triggered(path, **changes):
    """The form sends every field."""
    params = ParamsDict(params_of(load_job(path)))
    params.update(changes)
    return load_job(path, request_from(params.validate(), load_job(path)).overrides)


def where(job):
    return [(each.options.get("zone") or each.target, bool(each.options.get("use_spot"))) for each in job.placements]


def test_every_field_has_a_title_a_type_and_a_section(path):
    schemas = {name: param.schema for name, param in params_of(load_job(path)).items()}

    assert all(each["title"] and each["type"] for each in schemas.values())
    assert {name: each["section"] for name, each in schemas.items()} == {
        **dict.fromkeys(["num_nodes", "accelerators"], "Size"),
        **dict.fromkeys(["placement", "use_spot"], "Where"),
        **dict.fromkeys(["max_duration", "max_cost"], "Caps"),
        **dict.fromkeys(["envs.LR", "envs.EMPTY"], "Variables"),
        **dict.fromkeys(["publish", "like"], "Experiment"),
        **dict.fromkeys(["resume", "keep"], "Failures"),
    }
    assert schemas["placement"]["enum"] == ["any", "gke", "aks", "gke-1", "gke-2"]


def test_an_untouched_form_runs_the_job_as_its_file_has_it(path):
    assert triggered(path) == load_job(path)


def test_each_field_reaches_the_job(path):
    job = triggered(path, num_nodes=3, accelerators="T4:4", max_duration="2h", max_cost=99.5, **{"envs.LR": None})

    assert (job.num_nodes, str(job.accelerators), job.max_duration.seconds, job.max_cost) == (3, "T4:4", 7200, 99.5)
    assert job.envs == {"LR": "", "EMPTY": ""}
    assert triggered(path, max_cost=None).max_cost is None


def test_the_placements_can_be_narrowed_and_taken_off_spot(path):
    assert where(triggered(path, placement="gke")) == [("us-central1-a", True), ("us-central1-b", False)]
    assert where(triggered(path, placement="gke-2")) == [("us-central1-b", False)]
    assert where(triggered(path, placement="aks", use_spot=False)) == [("aks", False)]


@pytest.mark.parametrize(
    ("conf", "said"),
    [
        ({"run": "cat /etc/passwd"}, "unknown key `run`"),
        ({"LR": "2"}, "Did you mean `envs.LR`"),
        ({"max_costs": 1}, "Did you mean `max_cost`"),
        ({"envs": {"LR": 1}}, "unknown key `envs`"),
        ({"keep": "a while"}, "keep: "),
        ({"placement": "local"}, "Choose one of: any, gke"),
        ({"use_spot": "maybe"}, "write true or false"),
        ({"max_duration": "soon"}, "max_duration"),
    ],
)
def test_a_mistake_in_a_conf_is_refused(path, conf, said):
    with pytest.raises(BadInputError, match=said):
        load_job(path, request_from(conf, load_job(path)).overrides)
