"""A pytest plugin: with `--progress FILE`, a run that was stopped goes on with the tests that have not passed yet."""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--progress", type=Path, help="Note each passed test in this file, and leave out those in it.")
    parser.addoption("--keep-progress", action="store_true", help="Trust that file although the code has changed.")


def pytest_configure(config):
    if path := config.getoption("progress"):
        config.pluginmanager.register(Progress(path, config.rootpath, config.getoption("keep_progress")))


def fingerprint(checkout):
    """Of the content of all that git does not ignore, so that a commit changes nothing."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    digest = hashlib.sha256()
    for name in sorted(set(subprocess.check_output(listing, cwd=checkout).split(b"\0"))):
        if (path := checkout / os.fsdecode(name)).is_file():
            digest.update(name + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


class Progress:
    """The file has the code's fingerprint, and then the id of each passed test, one to a line."""

    def __init__(self, path, checkout, keep):
        self._path, self._left_out, self._not_passed = path, [], set()
        code = fingerprint(checkout)
        tested, *passed = (path.read_text().splitlines() if path.exists() else None) or [code]
        self._starts_afresh = tested != code and not keep
        self._passed = set() if self._starts_afresh else set(passed)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in (code, *sorted(self._passed))))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        self._left_out = [item for item in items if item.nodeid in self._passed]
        items[:] = [item for item in items if item.nodeid not in self._passed]
        config.hook.pytest_deselected(items=self._left_out)

    def pytest_report_collectionfinish(self):
        if self._starts_afresh:
            return "The code has changed since the last run, so this one starts afresh."
        if self._left_out:
            return f"Passed before, and left out: {len(self._left_out)}. To start afresh, delete {self._path}."
        return []

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self._not_passed.add(report.nodeid)
        elif report.when == "teardown" and report.nodeid not in self._not_passed:
            with self._path.open("a") as file:
                file.write(f"{report.nodeid}\n")

    def pytest_sessionfinish(self, session):
        if self._left_out and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
