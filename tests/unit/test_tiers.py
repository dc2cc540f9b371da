from tests.support import CHECKOUT

SLICE = [line for line in (CHECKOUT / ".ci/slice.txt").read_text().splitlines() if line.startswith("tests/")]


def test_each_line_of_the_slice_names_a_test():
    for line in SLICE:
        file, _, test = line.partition("[")[0].partition("::")
        assert (f"def {test}(" if test else "def test_") in (CHECKOUT / file).read_text(), (
            f"mend {line} in .ci/slice.txt"
        )


def test_the_slice_has_some_of_every_long_suite():
    suites = {path.parent.name for path in CHECKOUT.glob("tests/*/test_*.py")} - {"unit", "install", "real_cloud"}

    assert suites - {line.split("/")[1] for line in SLICE} == set(), "add a test of each to .ci/slice.txt"
