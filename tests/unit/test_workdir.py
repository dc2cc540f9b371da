import os
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mayfly.workdir import freeze


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def frozen(workdir, tmp_path, **options):
    freeze(workdir, tmp_path / "frozen.tar.gz", **options)
    with tarfile.open(tmp_path / "frozen.tar.gz") as tar:
        return {member.name: member for member in tar if not member.isdir()}


def kept_by_git(folder):
    command = ["git", "-c", "core.excludesFile=/dev/null", "ls-files", "-z", "--others", "--exclude-standard"]
    return sorted(subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.split("\0")[:-1])


def test_it_leaves_behind_exactly_what_git_ignores(tmp_path):
    repo = tmp_path / "repo"
    subprocess.run(["git", "init", "-q", repo], check=True)
    names = [
        "a.py",
        "a.log",
        "keep.log",
        "data/x",
        "sub/data",
        "sub/b.log",
        "top",
        "sub/top",
        "mine",
        "é x",
        "out/keep",
    ]
    write(repo / "code", dict.fromkeys(names, ""))
    rules = {".gitignore": "*.log\r\ndata/\n!\nout/\n", "code/.gitignore": "!keep.log\n/top\n!out/keep\n"}
    write(repo, rules | {"code/sub/.gitignore": "!*.log", ".git/info/exclude": "mine"})
    by_git = kept_by_git(repo / "code")

    assert sorted(frozen(repo / "code", tmp_path)) == by_git
    assert "a.log" not in by_git


RULES = [
    "*",
    "!*/",
    "!*.py",
    "*.pt",
    ".env",
    "!a/",
    "a/",
    "/a",
    "a/*",
    "a/**",
    "!a/**/",
    "!a/x.py",
    "**/b",
    "a/**/x.py",
]
RULES += ["!b", "b/", "*/", "a/b", "!**/*.pt", "x.*", "[ab]", "# x.py", "*/x.py", "**"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    repo = tmp_path_factory.mktemp("tree") / "repo"
    subprocess.run(["git", "init", "-q", repo], check=True)
    folders, names = ["", "a/", "a/a/", "a/b/", "b/", "b/a/"], ["x.py", "m.pt", ".env"]
    write(repo, {folder + name: "" for folder in folders for name in names} | {"a/a/b": ""})
    return repo


@settings(max_examples=200)
@given(st.lists(st.sampled_from(RULES), max_size=5), st.lists(st.sampled_from(RULES), max_size=2))
def test_any_mix_of_rules_agrees_with_git(tree, top, nested):
    write(tree, {".gitignore": "\n".join(top), "a/.gitignore": "\n".join(nested)})

    assert sorted(frozen(tree, tree.parent)) == kept_by_git(tree)


@pytest.mark.parametrize("rule", ["scratch/", "scratch/**", "*", "try"])
def test_a_workdir_that_is_ignored_as_a_whole_still_arrives(tmp_path, rule):
    files = {".git/HEAD": "", ".gitignore": f"{rule}\n.env", "scratch/try/train.py": "", "scratch/try/.env": ""}
    write(tmp_path / "repo", files)

    assert list(frozen(tmp_path / "repo/scratch/try", tmp_path)) == ["train.py"]


def test_links_modes_and_oddities(tmp_path, caplog):
    work = tmp_path / "work"
    write(tmp_path, {"work/run.sh": "", "work/results/old": "", "work/.git/config": "", "common/lib.py": "shared"})
    (work / "run.sh").chmod(0o700)
    (work / "inside").symlink_to(work / "run.sh")
    (work / "common").symlink_to("../common")
    (work / "up").symlink_to("..")
    os.mkfifo(work / "pipe")

    members = frozen(work, tmp_path, leave_out={work / "results"})

    assert sorted(members) == ["common/lib.py", "inside", "run.sh"]
    assert (members["inside"].linkname, members["run.sh"].mode, members["common/lib.py"].size) == ("run.sh", 0o777, 6)
    assert f"{work / 'pipe'} stays behind" in caplog.text
    assert f"{work / 'up'} stays behind" in caplog.text
