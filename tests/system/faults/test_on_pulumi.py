import pytest

from tests.support.clouds import world
from tests.support.faults import cases, matrix
from tests.support.faults.stage import IMPATIENT, OwnProgramStage
from tests.support.inbox import inbox
from tests.support.own_programs import connection_to

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.faults]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with (
        inbox() as mail,
        world(tmp_path_factory.mktemp("program-faults"), ["s3"], **IMPATIENT, **mail.variables) as clouds,
    ):
        clouds.project.add_connection("own_cloud", connection_to(clouds.google))
        yield OwnProgramStage(clouds, mail)


@pytest.mark.parametrize(("fault", "target", "task", "expected"), cases.ON_PULUMI.parameters())
def test_case(stage, fault, target, task, expected):
    matrix.run_case(stage, fault, target, task, expected)
