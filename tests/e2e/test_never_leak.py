"""A sample of the fault matrix. `make test-faults` has the rest."""

import pytest

from tests.support.faults import matrix
from tests.support.faults.stage import local_stage

SAMPLE = ["provision: SIGKILL of the Pulumi CLI", "train: The DAG is paused", "train: The run is marked success"]
CASES = {case.id: case for case in matrix.cases("On `local`")}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with local_stage(tmp_path_factory.mktemp("faults")) as stage:
        yield stage


@pytest.mark.parametrize(("fault", "target", "task", "expected"), [CASES[name] for name in SAMPLE])
def test_a_sample_of_the_matrix(stage, fault, target, task, expected):
    matrix.run_case(stage, fault, target, task, expected)
