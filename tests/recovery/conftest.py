from tests.e2e.conftest import idle_project, project  # noqa: F401
