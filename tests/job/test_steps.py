"""`steps` and `matrix` in a job file: what they mean, what is refused, and what a run can change."""

import textwrap

import pytest

from mayfly.airflow.params import params_of, request_from
from mayfly.errors import BadInputError
from mayfly.job.diagnostics.warnings import job_warnings
from mayfly.lease import Lease
from mayfly.lifecycle.run.start import new_lease
from mayfly.names import RunKey
from mayfly.planning.validation import load_job

pytestmark = pytest.mark.unit

THREE = """\
accelerators: A100:8
envs: {EPOCHS: 3, SEED: 0}
steps:
  - {name: prepare, run: python prepare.py, accelerators: none}
  - name: train
    run: torchrun train.py
    envs: {SEED: 010, SHAPE: [1, 2]}
    file_mounts: {/data: step://prepare}
    matrix: {LR: [1e-4, 3e-4, 1.10], WARMUP: [no, null]}
    max_parallel: 2
    best: {min: eval_loss}
  - name: evaluate
    run: python evaluate.py
    file_mounts: {/model: step://train/final}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None):
        (tmp_path / "job.yaml").write_text(textwrap.dedent(text))
        return load_job(tmp_path / "job.yaml", overrides)

    return load


def faults_of(load, text, overrides=None):
    with pytest.raises(BadInputError) as refusal:
        load(text, overrides)
    return [line.partition("job.yaml:")[2].strip() for line in str(refusal.value).splitlines()]


def test_the_top_level_supplies_what_a_step_leaves_out_and_values_stay_as_typed(load):
    job = load(THREE)
    train = job.step_named("train")

    assert [each.size for each in job.step_jobs] == ["1 x CPU", "1 x A100:8", "1 x A100:8"]
    assert job.of_step(train, 5).envs == {
        "EPOCHS": "3",
        "SEED": "010",
        "SHAPE": "[1, 2]",
        "LR": "1.10",
        "WARMUP": "null",
    }
    assert [list(train.variables(each).values()) for each in range(3)] == [
        ["1e-4", "no"],
        ["1e-4", "null"],
        ["3e-4", "no"],
    ]
    assert (train.trial_count, job.size) == (6, "up to 2 x A100:8")


def test_a_sweep_at_the_top_level_is_the_step_train(load):
    job = load("run: x\nmatrix: [{A: 1}, {A: 2, B: [1, 2]}]\nmax_parallel: 9")

    [step] = job.all_steps
    assert (step.name, step.concurrency, job.of_step(step, 1).envs) == ("train", 2, {"A": "2", "B": "[1, 2]"})


def test_only_a_lease_with_steps_is_in_a_newer_format_and_it_keeps_which_keys_a_step_has(load):
    plain, stepped = (new_lease(load(text), "run", RunKey("job", "one")) for text in ("run: x", THREE))

    opened = Lease.parse(stepped.to_json(), "the store")

    assert (Lease.parse(plain.to_json(), "the store").version, opened.version) == (6, 8)
    assert "step" not in plain.to_json()
    assert opened.job.step_jobs == stepped.job.step_jobs


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("step://prepare", "step://evaluate", 8, "`evaluate` has not ended when `train` begins"),
        ("step://prepare", "step://train", 8, "`train` has not ended when `train` begins"),
        ("step://prepare", "step://prepar", 8, "Did you mean `prepare`?"),
        ("step://prepare", "step:prepare", 8, "two slashes"),
        ("step://prepare", "step://prepare/../x", 8, "write step://NAME"),
        ("name: evaluate", "name: Train", 12, "there is a step `Train` already"),
        ("name: evaluate", "name: a.b", 12, "cannot name a task and a folder"),
        ("name: evaluate\n    run", "run", 12, "`name` is missing"),
        ("    run: python evaluate.py\n", "", 12, "the step `evaluate` has no `run`"),
        ("    best: {min: eval_loss}\n", "", 13, "a sweep without `best`"),
        ("{min: eval_loss}", "{min: a, max: b}", 11, "name one metric"),
        ("{min: eval_loss}", "eval_loss", 11, "best: {min: eval_loss}"),
        ("[no, null]", str(list(range(334))), 9, "it makes 1,002 trials"),
        ("[no, null]", "[]", 9, "WARMUP has no value"),
        ("WARMUP", "MAYFLY_X", 9, "Mayfly sets MAYFLY_X"),
        ("max_parallel: 2", "max_parallel: 0", 10, "too small"),
        ("max_parallel: 2", "max_paralel: 2", 10, "Did you mean `max_parallel`"),
        ("max_parallel: 2", "max_cost: 2", 10, "is for the whole run"),
        ("max_parallel: 2", "workdir: nowhere", 10, "is not a folder"),
        ("max_parallel: 2", "secrets: [LR]", 9, "LR is in `secrets` too"),
        ("max_parallel: 2", "max_parallel: 6\n    num_nodes: 6", 10, "with 6 trials at once, `local` runs at most 32"),
        ("accelerators: none", "accelerators: [T4, L4]", 4, "a step takes one kind"),
        ("accelerators: none", "best: {max: x}", 4, "there is no `matrix`"),
        ("accelerators: A100:8", "matrix: {A: [1]}", 1, "it belongs to one step"),
    ],
)
def test_a_fault_is_reported_once_with_its_line(load, old, new, line, words):
    [fault] = faults_of(load, THREE.replace(old, new))

    assert fault.startswith(f"{line}: ")
    assert words in fault


@pytest.mark.parametrize("steps", ["python train.py", "{prepare: {run: x}}", "[prepare]", "[[]]"])
def test_steps_of_another_shape_get_an_example(load, steps):
    [fault] = faults_of(load, f"steps: {steps}")

    assert "steps: [{name: prepare, run:" in fault


def test_the_limit_on_trials_is_for_all_steps_together(load):
    values = list(range(500))
    assert load(f"run: x\nsteps: [{{name: a, matrix: {{A: {values}}}}}, {{name: b, matrix: {{A: {values}}}}}]")
    [fault] = faults_of(
        load, f"run: x\nsteps: [{{name: a, matrix: {{A: {values}, B: [1, 2]}}}}, {{name: b, matrix: [{{}}]}}]"
    )

    assert "together they make 1,001 trials" in fault


def test_a_job_without_steps_still_needs_a_script_and_has_no_step_to_read(load):
    assert "it is empty" in faults_of(load, "run: ' '")[0]
    assert "`run` is missing" in faults_of(load, "steps: []")[0]
    assert "run://JOB/latest" in faults_of(load, "run: x\nfile_mounts: {/data: step://a}")[0]


def test_a_run_changes_values(load):
    changes = {"matrix.LR": "1, '2,5'", "max_parallel": "4", "best": "{max: f1}", "envs.EPOCHS": "9", "num_nodes": "2"}

    job = load(THREE, {f"steps.train.{key}": text for key, text in changes.items()} | {"accelerators": "T4"})

    train = job.step_named("train")
    assert (train.matrix["LR"], train.concurrency, str(train.best)) == (["1", "2,5"], 4, "the highest f1")
    assert [(each.size, each.envs["EPOCHS"]) for each in job.step_jobs[1:]] == [("2 x T4:1", "9"), ("1 x T4:1", "3")]


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        ("steps", "[]", "belongs to the job"),
        ("steps.train.name", "x", "belongs to the job"),
        ("steps.trian.run", "x", "Its steps are: prepare, train, evaluate"),
        ("steps.train", "x", "write steps.NAME.KEY"),
        ("steps.train.max_cost", "1", "max_cost"),
        ("steps.prepare.matrix", "{A: [1]}", "only where the file has a sweep"),
        ("matrix.LR", "1", "write steps.NAME before it"),
        ("steps.train.matrix", "", "cannot be empty"),
        ("steps.train.matrix.BATCH", "1", "It has: LR, WARMUP"),
        ("steps.train.matrix.LR", "[1", "steps.train.matrix.LR"),
        ("steps.train.envs.LR", "1", "Set `matrix.LR`"),
        ("envs.LR", "1", "Set `steps.train.matrix.LR`"),
        ("envs.SHAPE", "1", "Set `steps.train.envs.SHAPE`"),
        ("steps.train.max_parallel", "17", "can raise it to 16"),
        ("steps.train.num_nodes", "many", "not a whole number"),
    ],
)
def test_a_run_cannot_change_what_the_file_declares_and_no_override_is_ignored(load, key, text, words):
    [fault] = faults_of(load, THREE, {key: text})

    assert fault.startswith(f"the value given for {key}: ")
    assert words in fault


@pytest.mark.parametrize(
    "text",
    [
        THREE,
        "run: x\nenvs: {A: 0}\nmatrix: {A: ['a, b', '', '-', 'ü: #'], B: [-1, a/b]}",
        "run: x\nmatrix: [{A: 'a: b'}, {}]",
    ],
)
def test_the_form_as_it_comes_changes_no_step(load, text):
    job = load(text)
    form = {key: param.value for key, param in params_of(job).items()}

    again = load(text, request_from(form, job).overrides)

    assert any("matrix" in key for key in form)
    assert (again.step_jobs, [x.matrix for x in again.all_steps]) == (job.step_jobs, [x.matrix for x in job.all_steps])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("run: x\nmatrix: {A: [1, 2], num_nodes: [1, 2]}", "`num_nodes` is only a variable here"),
        ("run: x\nmatrix: {A: [1, 2], exclude: [{A: 1}]}", "To choose the trials, list them"),
        ("run: x ${{ matrix.A }}\nmatrix: {A: [1, 2]}", "so write $A."),
        ("run: x\nmatrix: {A: [1, 1, 2]}", "1 of the 3 trials would repeat"),
    ],
)
def test_a_likely_mistake_in_a_matrix_is_warned_of(load, text, words):
    assert [words in each for each in job_warnings(load(text))] == [True]


def test_a_trackers_id_that_all_trials_would_share_is_warned_of(load):
    text = 'run: x\nmatrix: {A: [1, 2]}\nenvs: {WANDB_RUN_ID: "${MAYFLY_RUN_ID}%s"}'

    assert ["the same in every trial" in each for each in job_warnings(load(text % ""))] == [True]
    assert job_warnings(load(text % "-${MAYFLY_TRIAL}")) == []
