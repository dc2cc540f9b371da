import pytest

from tests.support.faults import cases, matrix
from tests.support.faults.stage import StepsStage, local_stage

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.faults]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with local_stage(tmp_path_factory.mktemp("faults"), StepsStage) as stage:
        yield stage


@pytest.mark.parametrize(("fault", "target", "task", "expected"), cases.IN_STEPS.parameters())
def test_case(stage, fault, target, task, expected):
    matrix.run_case(stage, fault, target, task, expected)
