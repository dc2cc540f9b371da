import sys
from pathlib import Path

import pytest

from mayfly.errors import BadInputError
from mayfly.job.diagnostics.warnings import job_warnings
from mayfly.planning.validation import load_job

pytestmark = pytest.mark.unit


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None, name="job.yaml", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(tmp_path / name, overrides, **options)

    return load


def test_only_run_is_required(load, home):
    job = load("run: python train.py", name="fine tune.yml")

    assert (job.name, job.run, job.num_nodes, job.max_active_runs) == ("fine-tune", "python train.py", 1, 1)
    assert (job.schedule, job.accelerators, job.workdir) == (None, None, None)
    assert [placement.target for placement in job.placements] == ["local"]
    assert job.storage == str(home / "storage")


def test_paths_start_at_the_job_file(load, tmp_path):
    (tmp_path / "café code").mkdir()
    (tmp_path / "python").symlink_to(sys.executable)

    job = load("run: x\nworkdir: café code\nstorage: ./out/../models\nplacements: [{target: local, python: python}]")

    assert (job.workdir, job.storage) == (tmp_path / "café code", str(tmp_path / "models"))
    # Following the link would leave the virtual environment.
    assert job.placements[0].options == {"python": str(tmp_path / "python")}


@pytest.mark.parametrize(
    "typed",
    [
        *("3e-4", "010", "no", "1.10", "1:30", "null", "~", "", "0x1F", "2026-01-02", "$HOME", "="),
        *("{{ ds }}", "[1, 010]", '{"lr": 1.10}', "say \"$(a)\" 'b'"),
    ],
)
def test_a_variable_is_passed_on_as_typed(load, typed):
    assert load(f"run: x\nenvs:\n  VALUE: {typed}\n").envs == {"VALUE": typed}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_job(load, encoding):
    text = "---\nrun: |\n  echo é\n  echo b\nnum_nodes: 2\n"

    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


def test_anchors_merges_and_empty_keys(load):
    job = load("run: x\nschedule:\nsetup: null\nplacements:\n- &a {target: local}\n- {<<: *a, host_tools: no}")

    assert (job.schedule, job.setup) == (None, None)
    assert [placement.options for placement in job.placements] == [{}, {"host_tools": False}]


@pytest.mark.parametrize(
    ("typed", "understood"), [("A100:8", "A100:8"), ("a100-80gb:2", "A100-80GB:2"), ("L4", "L4:1")]
)
def test_accelerators(load, typed, understood):
    assert str(load(f"run: x\naccelerators: {typed}").accelerators) == understood


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("run: x\nnum_node: 2", 2, "unknown key `num_node`. Did you mean `num_nodes`?"),
        ("\nrn: x", 2, "Did you mean `run`?"),
        ("run: x\nartifacts: [a]", 2, "artifacts_from_checkpoints"),
        ("run: x\nartifacts_from_checkpoints: true", 2, "it takes patterns"),
        ("run: x\nartifacts_from_checkpoints: {a: b}", 2, "write it as in `artifacts_from_checkpoints: ["),
        ("run: x\nartifacts_from_checkpoints: '*.json, *.pt'", 2, "Write several as a list"),
        ("run: x\nartifacts_from_checkpoints: ['**', '!step-*']", 2, "cannot leave files out"),
        ("run: x\nartifacts_from_checkpoints: [$MAYFLY_CHECKPOINT_DIR/a]", 2, "without that folder's own"),
        ("run: x\nzzz: 1", 2, "valid keys: accelerators, alerts, artifacts_from"),
        ("run: x\nplacements:\n- target: local\n  pyhton: a", 4, "Did you mean `python`?"),
        ("run: x\nplacements:\n- target: locl", 3, "Did you mean `local`?"),
        ("run: x\nplacements:\n- taget: local", 3, "unknown key `taget`. Did you mean `target`?"),
        ("run: x\nplacements:\n- target: local\n  python: nowhere", 4, "is not a program"),
        ("run: x\nplacements: []", 2, "[{target: local}]"),
        ("run: x\nplacements: [local]", 2, "[{target: local}]"),
        ("num_nodes: 2", 1, "`run` is missing"),
        ("run: ' '", 1, "it is empty"),
        ("run: [a, b]", 1, "Write `run: |`"),
        ("run: {a: b}", 1, "expected text"),
        ("", 1, "a job is a mapping"),
        ("run: x\nrun: y", 2, "already set on line 1"),
        ("run: x\nenvs:\n\tA: b", 3, "no tab"),
        ("run: echo a: b", 1, "put the value in quotes"),
        ("run: x\n---\nrun: y", 3, "second document"),
        ("run: x\nimage: {{ ds }}", 2, "needs quotes"),
        ("run: x\nenvs: {A: !important }\n", 2, "as a tag"),
        ("run: ! grep -q nan loss.txt", 1, "Put the value in quotes"),
        ("run: x\nenvs:\n  my-var: 1", 3, "is not a valid variable name"),
        ("run: x\nenvs:\n  MAYFLY_OUTPUT_DIR: /a", 3, "Mayfly sets"),
        ("run: x\nenvs: A=1", 2, "envs: {LR: 3e-4}"),
        ("run: x\nsecrets: TOKEN", 2, "secrets: [HF_TOKEN]"),
        ("run: x\nsecrets: [A]\nenvs:\n  A: b", 4, "in `secrets` too"),
        ("run: x\nnum_nodes: two", 2, "'two' is not a whole number"),
        ("run: x\nnum_nodes: 0", 2, "0 is too small. The least is 1."),
        ("run: x\nmax_active_runs: 99999999999999999999", 2, "The most is 1000."),
        ("run: x\nsecrets: [TOKEN=abc]", 2, "secrets: give the name alone"),
        ("run: x\nschedule: */5 * * * *", 2, "put the value in quotes"),
        ("run: x\nstorage: $HOME/models", 2, "start it with ~/"),
        ("run: x\naccelerators: A100x8", 2, "as in A100:8"),
        ("run: x\nnum_nodes: 64", 2, "at most 32 nodes"),
        ("run: x\naccelerators: A100:0", 2, "as in A100:8"),
        ("run: x\nschedule: 0 2 * *", 2, "five fields"),
        ("run: x\nschedule: 0 2 30 2 *", 2, "never comes"),
        ("run: x\ntimezone: europe/berln", 2, "Did you mean Europe/Berlin?"),
        ("run: x\ntimezone: New York", 2, "Did you mean America/New_York?"),
        ("run: x\ntimezone: Rome", 2, "Did you mean Europe/Rome?"),
        ("run: x\ntimezone: utc", 2, "Did you mean UTC?"),
        ("run: x\ntimezone: CEST", 2, "Use a region and a city"),
        ("run: x\ntimezone: PST", 2, "Use a region and a city"),
        ("run: x\ntimezone: UTC+2", 2, "Use a region and a city"),
        ("run: x\nschedule_interval: '@daily'", 2, "Did you mean `schedule`?"),
        ("run: x\ncatchup: false", 2, "skips the times that it missed"),
        ("run: x\nname: a/b", 2, "cannot name a DAG"),
        ("run: x\nworkdir: nowhere", 2, "is not a folder"),
        ("run: x\nstorage: job.yaml/models", 2, "is a file"),
        (b"run: x\nsetup: caf\xe9", 2, "Save the file as UTF-8"),
        ("run: x\nsetup: a\x1b[0m", 2, "U+001B"),
        ("run: x\nenvs:\n\xa0\xa0A: b", 3, "no-break space"),
        ("run: x\nnum_nodes:\xa02", 2, "no-break space"),
        ("```yaml\nrun: x\n```", 1, "Markdown fence"),
        ("run: x\nschedule: @daily", 2, "no value start with @. Put the value in quotes."),
        ("run: x\nnum_nodes:2\nimage: y", 2, "Put a space after the colon"),
        ('run: "$PYTHON" train.py', 1, "more follows a closing quote"),
        ('run: x\nworkdir: "C:\\data"', 2, "Use single quotes"),
        ("run: x\nenvs:\n    A: b\n  B: c", 4, "indentation"),
        ("run: x\nenvs: {TAGS: a,b}", 2, "put one with commas in quotes"),
        ("run: x\nenvs: {ID: ${MAYFLY_RUN_ID}}", 2, "needs quotes"),
        ("run: x\nmax_duration: 1:30", 2, "1:30 is ambiguous. Write 1h30m or 1m30s."),
        ("run:\n  echo starting\n  python train.py", 1, "YAML joins these lines"),
        ("run: >\n  # train\n  python t.py", 1, "YAML joins these lines"),
        ("run: x\nsetup: pip install \\\n  a", 2, "YAML joins these lines"),
        ('run: echo "step #1"; python t.py', 1, "YAML ends the value at ` #`"),
        ("run: x\nenvs:\n  COLOR: #ff0000", 3, "Put it in quotes"),
        ("run: x\nenvs:\n  QUERY: &abc", 3, "Put it in quotes"),
        ("run: | python t.py", 1, "the text starts on the next line"),
        ("run: x\nimage: docker:nvcr.io/nvidia/pytorch:24.01", 2, "without `docker:`"),
        ("run: x\ntimeout: 2h", 2, "Did you mean `max_duration`?"),
        ("run: x\nschedule: {cron: '@daily'}", 2, 'Write `schedule: "@daily"`'),
        ("run: x\nplacements: [{target: aws}]", 2, "`pulumi` creates a cluster there"),
        ("\u200brun: x", 1, "unknown key `\\u200brun`"),
        ("run: x\nmax_duration: 90", 2, "Give it a unit"),
        ("run: x\nuse_spot: true", 2, "It belongs in a placement"),
        ("run: x\nplacements:\n- target: local\n  num_nodes: 2", 4, "It belongs at the top level"),
        ("run: x\nplacements:\n- target: gcp", 3, "Did you mean `gke`?"),
        ("run: x\nplacements:\n- cloud: gcp", 3, "Did you mean `target`?"),
        ("run: x\nplacements:\n- vm_size: big\n  target: azureml", 3, "Did you mean `instance_type`?"),
        ("run: &a [*a]", 1, "Check the aliases"),
    ],
)
def test_bad_input_is_refused_with_the_file_the_line_and_the_cause(load, tmp_path, text, line, said):
    with pytest.raises(BadInputError) as refusal:
        load(text)

    assert str(refusal.value).startswith(f"{tmp_path / 'job.yaml'}:{line}: ")
    assert said in str(refusal.value).splitlines()[0]


def merge_bomb(width=60):
    lines = [f"x-0-{number}: &m0-{number} {{k{number}: 1}}" for number in range(width)]
    for level in (1, 2, 3):
        below = ", ".join(f"*m{level - 1}-{number}" for number in range(width))
        lines += [f"x-{level}-{number}: &m{level}-{number} {{<<: [{below}]}}" for number in range(width)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        "x-0: &a0 [x]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 10)),
        f"x-0: &long {'x' * 100_000}\nx-1: [{'*long,' * 5000}]",
        merge_bomb(),
        "x-0: " + "[" * 100_000,
        "x-0: [" + "1," * 100_000 + "]",
    ],
    ids=["aliases", "a long text", "merges", "nesting", "values"],
)
def test_a_file_beyond_the_limits_is_refused(load, text):
    with pytest.raises(BadInputError, match="more than 10,000 values, 20 levels or 1 MB"):
        load(text)


def test_an_endless_file_is_not_read_to_its_end():
    with pytest.raises(BadInputError, match="larger than 256 KB"):
        load_job(Path("/dev/zero"))


@pytest.mark.parametrize(
    ("typed", "command"),
    [
        ("python t.py\n  --lr 1\n  model=big", "python t.py --lr 1 model=big"),
        (">-\n  cd src &&\n  python t.py", "cd src && python t.py"),
        (">-\n  cd src\n\n  python t.py", "cd src\npython t.py"),
        ("echo 'a' # it's fine", "echo 'a'"),
    ],
)
def test_one_command_may_be_spread_over_lines(load, typed, command):
    assert load(f"run: {typed}\nimage: docker:27\naccelerators: no").run == command


def test_what_is_valid_and_hardly_meant_is_warned_of(load):
    job = load("run: echo $SKYPILOT_NODE_RANK\nenvs:\n  PATH: $PATH:/x\n  ID: ${MAYFLY_RUN_ID}\n  num_nodes: 2")

    assert [each.split(".")[0] for each in job_warnings(job)] == [
        "`num_nodes` is a variable here",
        "PATH is the literal text $PATH:/x, as variables are not expanded in `envs`",
        "Mayfly does not set SKYPILOT_NODE_RANK",
    ]


def test_overrides(load):
    overrides = {
        "num_nodes": "4",
        "envs.LR": "a=b: {c}",
        "envs.NCCL_DEBUG": "INFO",
        "accelerators": "",
        "secrets": "[A]",
        "gate": "",
    }

    job = load("run: x\nenvs: {LR: 1, KEPT: 2}\naccelerators: T4\ngate: {metric: a, min: 1}", overrides)

    assert (job.num_nodes, job.accelerators, job.secrets, job.gate) == (4, None, ["A"], [])
    assert job.envs == {"LR": "a=b: {c}", "KEPT": "2", "NCCL_DEBUG": "INFO"}


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("nodes", "2", "Did you mean `num_nodes`?"),
        ("EPOCHS", "2", "Did you mean `envs.EPOCHS`?"),
        ("envs.EPOCH", "2", "Did you mean `envs.EPOCHS`?"),
        ("num_nodes", "many", "the value given for num_nodes: 'many' is no"),
        ("schedule", "@daily", "Change it in the file"),
    ],
)
def test_bad_overrides(load, key, value, said):
    with pytest.raises(BadInputError) as refusal:
        load("run: x\nenvs: {EPOCHS: 1}", {key: value})

    assert said in str(refusal.value)


def test_an_unknown_target_flag(load):
    with pytest.raises(BadInputError, match="--target: unknown target `moon`"):
        load("run: x", only_target="moon")


@pytest.mark.parametrize(
    ("keys", "is_missing"),
    [
        ("run: torchrun train.py", True),
        ("run: torchrun --nnodes 2 --standalone ./src/train.py --lr 1\nsetup: pip install a && pip install b", True),
        ("run: |\n  # tonight\n  export A=b\n\n  python3 -u train.py", True),
        ("run: torchrun /opt/train.py", False),
        ("run: python -m trainer config.py", False),
        ("run: cd /opt && python train.py", False),
        ("run: python train.py\nsetup: pip install a; git clone URL .", False),
    ],
)
def test_a_script_that_nothing_brings_is_doubted(load, keys, is_missing):
    assert ["train.py. Name the folder" in each for each in job_warnings(load(keys))] == [True] * is_missing


def test_a_script_that_the_workdir_lacks_is_doubted(load, tmp_path):
    (tmp_path / "train.py").touch()

    assert job_warnings(load("run: torchrun train.py\nworkdir: .")) == []
    assert "There is no trian.py in the workdir" in job_warnings(load("run: torchrun trian.py\nworkdir: ."))[0]


def test_a_script_is_not_taken_for_a_job_file(load):
    with pytest.raises(BadInputError, match=r"train\.py is a script, not a job file"):
        load("import torch\nif True:\n    pass", name="train.py")
