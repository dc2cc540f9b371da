import json
import os
import subprocess
import tarfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mayfly.errors import BadInputError
from mayfly.planning.validation import load_job
from mayfly.planning.workdir_report import WorkdirReport, contents_of
from mayfly.storage import git
from mayfly.storage.workdir import Contents, freeze

pytestmark = pytest.mark.unit


@pytest.fixture(autouse=True)
def own_git_config(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder := tmp_path_factory.mktemp("config")))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(folder / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return folder


def run_git(folder, *arguments):
    options = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", "-C", folder, *options, *arguments], check=True, capture_output=True)


def repository(folder, tracked, untracked=()):
    write(folder, tracked)
    run_git(folder, "init")
    run_git(folder, "add", "--force", ".")
    run_git(folder, "commit", "-m", "all")
    write(folder, dict.fromkeys(untracked, ""))
    return folder


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def frozen(workdir, tmp_path, **options):
    freeze(Contents.of(workdir, **options), tmp_path / "frozen.tar.gz")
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


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(RULES), max_size=5), st.lists(st.sampled_from(RULES), max_size=2))
def test_any_mix_of_rules_agrees_with_git_also_without_a_repository(tree, top, nested):
    write(tree, {".gitignore": "\n".join(top), "a/.gitignore": "\n".join(nested)})
    by_git = kept_by_git(tree)

    assert sorted(frozen(tree, tree.parent)) == by_git
    (tree / ".git").rename(tree.parent / "aside")
    try:
        assert sorted(frozen(tree, tree.parent)) == by_git
    finally:
        (tree.parent / "aside").rename(tree / ".git")


@pytest.mark.parametrize("rule", ["scratch/", "scratch/**", "*", "try"])
def test_a_workdir_that_is_ignored_as_a_whole_still_arrives(tmp_path, rule):
    repository(tmp_path / "repo", {".gitignore": f"{rule}\n.env"}, ["scratch/try/train.py", "scratch/try/.env"])

    assert list(frozen(tmp_path / "repo/scratch/try", tmp_path)) == ["train.py"]


@pytest.mark.parametrize("rule", ["scratch/", "scratch/**", "*"])
def test_git_decides_in_an_ignored_workdir_of_which_it_tracks_a_file(tmp_path, rule):
    untracked = ["scratch/credentials.json", "scratch/data/rows"]
    repository(tmp_path / "repo", {".gitignore": rule, "scratch/train.py": ""}, untracked)

    assert [name for name, member in frozen(tmp_path / "repo/scratch", tmp_path).items() if member.isfile()] == [
        "train.py"
    ]


def test_links_modes_and_oddities(tmp_path):
    work = tmp_path / "work"
    write(tmp_path, {"work/run.sh": "", "work/results/old": "", "common/lib.py": "shared"})
    run_git(work, "init")
    (work / "run.sh").chmod(0o700)
    (work / "inside").symlink_to(work / "run.sh")
    (work / "common").symlink_to("../common")
    (work / "up").symlink_to("..")
    os.mkfifo(work / "pipe")

    members = frozen(work, tmp_path, leave_out={work / "results"})

    assert sorted(members) == ["common/lib.py", "inside", "run.sh"]
    assert (members["inside"].linkname, members["run.sh"].mode, members["common/lib.py"].size) == ("run.sh", 0o777, 6)
    assert [each.partition(":")[0] for each in Contents.of(work).warnings] == [
        f"{work / 'pipe'} stays behind",
        f"{work / 'up'} stays behind",
    ]


TRACKED = {".gitignore": "*.json\ndata/\n", "src/model.json": "", "src/data/words": "", "src/gone.py": "", "top.py": ""}
UNTRACKED = ["src/new.py", "src/new.json", "src/data/big", "src/.env", "src/mine"]
IN_SRC = ["data/words", "model.json", "new.py"]


@pytest.fixture
def repo(tmp_path, own_git_config):
    repo = repository(tmp_path / "re po", TRACKED, UNTRACKED)
    write(own_git_config, {"git/ignore": ".env"})
    write(repo, {".git/info/exclude": "mine"})
    (repo / "src/gone.py").unlink()
    return repo


def test_tracked_files_go_and_every_kind_of_exclude_applies(repo, tmp_path):
    assert sorted(frozen(repo, tmp_path)) == [".gitignore", *(f"src/{name}" for name in IN_SRC), "top.py"]
    assert sorted(frozen(repo / "src", tmp_path)) == IN_SRC
    assert Contents.of(repo).warnings == []


@pytest.mark.parametrize("scope", ["--global", "--local"])
@pytest.mark.parametrize("is_ignored_itself", [False, True])
def test_the_excludes_file_that_the_config_names_applies(repo, tmp_path, scope, is_ignored_itself):
    write(tmp_path, {"my excludes": "new.py\n" + "src/" * is_ignored_itself})
    run_git(repo, "config", scope, "core.excludesFile", tmp_path / "my excludes")
    run_git(repo, "rm", "-r", "--cached", "src")

    assert sorted(frozen(repo / "src", tmp_path)) == [".env"]


def test_a_linked_worktree_has_its_own_files_and_the_repositorys_excludes(repo, tmp_path):
    run_git(repo, "worktree", "add", tmp_path / "other")
    write(tmp_path / "other", dict.fromkeys(UNTRACKED, ""))

    assert sorted(frozen(tmp_path / "other/src", tmp_path)) == sorted([*IN_SRC, "gone.py"])


def test_submodules_and_nested_repositories_answer_for_themselves(repo, tmp_path):
    library = repository(tmp_path / "library", {".gitignore": "*.o", "kept.o": "", "config.json": ""})
    run_git(repo, "submodule", "add", library, "src/sub")
    run_git(repo, "clone", library, "src/clone")
    write(repo / "src", {f"{where}/{name}": "" for where in ("sub", "clone") for name in ("built.o", ".env", "new.c")})

    theirs = [
        f"{where}/{name}" for where in ("sub", "clone") for name in (".gitignore", "kept.o", "config.json", "new.c")
    ]
    assert sorted(frozen(repo / "src", tmp_path)) == sorted(IN_SRC + theirs)

    run_git(repo, "submodule", "deinit", "--force", "src/sub")
    assert Contents.of(repo).warnings == [f"The submodule {repo}/src/sub is empty. Run `git submodule update --init`."]


def test_a_linked_folder_follows_git_there_and_an_ignored_one_is_not_copied(repo, tmp_path):
    work = repository(tmp_path / "work", {".gitignore": "data/\nnew.py"})
    (work / "shared").symlink_to(repo / "src")
    (work / "data").symlink_to(repo / "src/data")

    assert sorted(frozen(work, tmp_path)) == [".gitignore", "shared/data/words", "shared/model.json"]


def test_the_outer_rules_keep_a_nested_clones_secrets_and_a_tracked_links_data_behind(tmp_path):
    write(tmp_path, {"elsewhere/images.bin": "large"})
    (tmp_path / "outer").mkdir()
    (tmp_path / "outer/data").symlink_to(tmp_path / "elsewhere")
    outer = repository(tmp_path / "outer", {".gitignore": ".env\n*.ckpt\ndata/"})
    repository(outer / "lib", {"tiny.ckpt": ""}, [".env", "large.ckpt", "new.py"])

    assert sorted(frozen(outer, tmp_path)) == [".gitignore", "lib/new.py", "lib/tiny.ckpt"]


def test_folders_without_a_file_arrive_unless_ignored(tmp_path):
    repo = repository(tmp_path / "repo", {".gitignore": "*.log\ncache/"}, ["logs/a.log", "cache/a"])
    (repo / "out").mkdir()

    assert [each.path.name for each in Contents.of(repo).entries] == [".gitignore", "logs", "out"]


def test_a_name_that_differs_from_gits_only_in_case_goes(tmp_path):
    repo = repository(tmp_path / "repo", {"Train.py": ""})
    run_git(repo, "config", "core.ignoreCase", "true")
    (repo / "Train.py").rename(repo / "train.py")

    assert list(frozen(repo, tmp_path)) == ["train.py"]


def test_odd_names_go_and_are_shown(tmp_path):
    names = ["a\nb", ":x", "é", "e\u0301", "*", os.fsdecode(b"caf\xe9")]
    repo = repository(tmp_path / "repo", {".gitignore": "*.log"}, [*names, names[-1] + ".log"])

    assert sorted(frozen(repo, tmp_path)) == sorted([".gitignore", *names])
    assert "caf\ufffd.log" in WorkdirReport.of(Contents.of(repo)).lines()[-1]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a repository away")
def test_a_repository_of_another_owner_is_read_and_its_monitor_is_not_started(repo, tmp_path):
    run_git(repo, "config", "core.fsmonitor", f"touch {tmp_path}/started #")
    for path in (repo, *repo.rglob("*")):
        os.chown(path, 12345, 12345)
    assert b"dubious ownership" in subprocess.run(["git", "status"], cwd=repo, capture_output=True).stderr

    assert sorted(frozen(repo / "src", tmp_path)) == IN_SRC
    assert not (tmp_path / "started").exists()


def test_the_variables_of_a_git_hook_change_nothing(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "another"))

    assert sorted(frozen(repo / "src", tmp_path)) == IN_SRC


@pytest.mark.parametrize("cause", ["it is not installed", "index"])
def test_without_an_answer_of_git_the_rules_apply_with_a_warning(repo, tmp_path, monkeypatch, cause):
    if cause == "index":
        (repo / ".git/index").write_text("damaged")
    else:
        monkeypatch.setenv("PATH", str(tmp_path))

    assert sorted(frozen(repo / "src", tmp_path)) == ["new.py"]
    [warning] = Contents.of(repo / "src").warnings
    assert warning.startswith(f"git cannot be asked about {repo}/src: ")
    assert cause in warning


def test_a_git_that_hangs_refuses_the_run(repo, monkeypatch):
    (repo / ".git/index").unlink()
    os.mkfifo(repo / ".git/index")
    monkeypatch.setattr(git, "_SECONDS", 0.2)

    with pytest.raises(BadInputError, match="git has not answered"):
        Contents.of(repo)


def test_plan_says_what_goes_and_what_stays(tmp_path, plan):
    files = {
        ".gitignore": "data/\n*.pt\n",
        "venv/pyvenv.cfg": "",
        "venv/lib/a.py": "x" * 2048,
        "conda/conda-meta/history": "",
    }
    files |= {".venv/.gitignore": "*", ".venv/pyvenv.cfg": "x" * 99, "data/a/b": "x" * 3072, "data/c": "x" * 1024}
    write(tmp_path / "code", files | {f"{size}.pt": "x" * size for size in (1, 2, 3, 4, 500)})
    write(tmp_path, {"job.yaml": "run: x\nworkdir: code"})

    said, shown = plan("job.yaml"), json.loads(plan("job.yaml", "--json"))

    assert "4 files to upload, 2.0 KB in all." in said
    assert "data/ (4.0 KB), 500.pt (500 bytes), .venv/ (100 bytes), 4.pt (4 bytes), 3.pt (3 bytes) and 2 more." in said
    assert [each.partition(" is uploaded")[0] for each in shown["warnings"]] == [
        "The virtual environment conda/ (0 bytes)",
        "The virtual environment venv/ (2.0 KB)",
    ]
    assert (shown["workdir"]["files"], shown["workdir"]["bytes"], shown["workdir"]["left_out"]) == (4, 2059, 7)


def test_a_large_workdir_names_its_largest_parts_and_an_empty_one_is_warned_of(tmp_path):
    write(tmp_path, {"job.yaml": "run: x\nworkdir: code\nstorage: code/out", "code/data/a": "", "code/out/old": "x"})
    os.truncate(tmp_path / "code/data/a", 2**30)
    job = load_job(tmp_path / "job.yaml")
    assert WorkdirReport.of(contents_of(job)).lines() == [
        "1 file to upload, 1.0 GB in all.",
        "The largest: data/ (1.0 GB).",
    ]

    write(tmp_path, {"code/.gitignore": "*"})
    assert WorkdirReport.of(contents_of(job)).warnings[0].startswith("No file of the workdir is uploaded")
