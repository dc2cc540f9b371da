"""These tests use the caller's own credentials and network, so `make test-cloud` leaves out the guards of tests/."""


def pytest_addoption(parser):
    parser.addoption("--job", default="", help="A job file whose storage and placements to use.")
