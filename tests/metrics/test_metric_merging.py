"""Which of the values in many files, ranks and attempts make a curve, and which may be judged."""

import math
import shutil

import pytest

from mayfly.job.gate import Gate
from mayfly.lifecycle.step.gate import judge
from mayfly.lifecycle.step.metrics import Metrics
from mayfly.metrics.scanner import Scanner
from tests.support.metrics import EVENTS, SAMPLES, Rank, event, sample, state

pytestmark = pytest.mark.unit

FIRST_HALF = {10: {"loss": 3}, 20: {"loss": 2, "accuracy": 0.97}}
WRITERS = {
    "checkpoints/checkpoint-{step}/trainer_state.json": state,
    EVENTS: lambda history: b"".join(event(step, **values) for step, values in history.items()),
    "checkpoints/logs/metrics.csv": lambda history: (
        "step,loss,accuracy\n"
        + "".join(f"{step},{row['loss']},{row.get('accuracy', '')}\n" for step, row in history.items())
    ),
    "checkpoints/metrics.jsonl": lambda history: "".join(
        str({"step": step} | row).replace("'", '"') + "\n" for step, row in history.items()
    ),
}
every_format = pytest.mark.parametrize("pattern", WRITERS)


def file_of(pattern, history):
    return pattern.format(step=max(history)), WRITERS[pattern](history)


def checkpoint(step):
    return f"checkpoints/checkpoint-{step}/trainer_state.json"


def missed(metrics, *gated):
    return [
        each.finding for each in judge([Gate(metric=name, min=0.9) for name in gated], metrics, None) if not each.passed
    ]


def test_metrics_jsonl_wins_a_clash_and_the_others_add_their_metrics(tmp_path):
    rank = Rank(tmp_path).write("artifacts/metrics.jsonl", '{"step": 1, "accuracy": 0.5}')
    for pattern in WRITERS:
        rank.write(*file_of(pattern, FIRST_HALF))

    metrics = rank.metrics()

    assert (metrics.curves["accuracy"].points, metrics.last["accuracy"], metrics.last["loss"]) == ([(1, 0.5)], 0.5, 2)


def test_any_rank_may_log_and_the_lowest_wins_a_clash(tmp_path):
    last = Rank(tmp_path, rank=3).write("artifacts/a/b/c/rank_3/events.out.tfevents.1", event(2, loss=9, speed=7))
    first = Rank(tmp_path).write("artifacts/a/b/c/rank_0/events.out.tfevents.1", event(1, loss=1))

    assert first.metrics(others=[last.final()]).last == {"loss": 1, "speed": 7}


def test_folders_with_different_curves_of_one_name_join_that_name(tmp_path):
    rank = Rank(tmp_path)
    shutil.copytree(SAMPLES / "torch", rank.results / "artifacts/runs")

    metrics = rank.metrics("error")

    assert (metrics.last["error_train/error"], metrics.last["error_val/error"], metrics.last["best"]) == (
        0.1,
        0.3,
        0.25,
    )
    assert "Did you mean `error_train/error` or `error_val/error`?" in missed(metrics, "error")[0]


def test_a_gate_on_a_folders_metric_holds_also_when_both_folders_agree(tmp_path):
    rank = Rank(tmp_path)
    for folder in ("train", "validation"):
        rank.write(f"artifacts/logs/20260101-120000/{folder}/events.out.tfevents.1", event(0, accuracy=1))

    assert missed(rank.metrics("validation/accuracy"), "validation/accuracy") == []


@every_format
@pytest.mark.parametrize("folder", ["artifacts/z", "artifacts/logs", "checkpoints/run-9"])
def test_an_earlier_copy_of_a_file_is_neither_a_clash_nor_the_last_word(tmp_path, pattern, folder):
    rank = Rank(tmp_path).write(*file_of(pattern, FIRST_HALF | {30: {"loss": 1, "accuracy": 0.5}}))
    path, content = file_of(pattern, FIRST_HALF)

    last = rank.write(f"{folder}/{path.rpartition('/')[2]}", content).metrics().last

    assert (last["loss"], last["accuracy"]) == (1, 0.5)


def test_a_last_report_without_a_step_counts_and_leaves_the_curve(tmp_path):
    rank = Rank(tmp_path).write("artifacts/version_9/metrics.csv", "step,acc\n4,0.5\n8,0.6\n")

    metrics = rank.write("artifacts/version_10/metrics.csv", "step,acc\n0,0.7\n").metrics()

    assert (metrics.curves["acc"].points, metrics.last["acc"]) == ([(4, 0.5), (8, 0.6), (8, 0.7)], 0.7)


def test_an_attempt_that_only_validates_leaves_the_other_curves_whole(tmp_path):
    rank = Rank(tmp_path, 2, restored={EVENTS: event(0, loss=9, accuracy=0.1) + event(8, loss=1, accuracy=0.6)})

    assert rank.write(f"{EVENTS}.2", event(0, accuracy=0.7)).metrics().last == {"loss": 1, "accuracy": 0.7}


@pytest.mark.parametrize("logger", ["csv", "events"])
@pytest.mark.parametrize("is_restored", [True, False])
def test_lightnings_resumed_attempt_replaces_the_steps_that_it_repeats(tmp_path, logger, is_restored):
    paths = sorted(SAMPLES.glob(f"{logger}/*/*/*"))
    before, after = ((f"checkpoints/{path.relative_to(SAMPLES)}", path.read_bytes()) for path in paths)
    first = Rank(tmp_path).write(*before).live()
    second = Rank(tmp_path, 2, restored=dict([before] * is_restored)).write(*after)

    metrics = second.metrics("val_acc", others=[first])

    own = [digest.sources[-1].written["train_loss"].points for digest in (first, second.final())]
    assert metrics.curves["train_loss"].points == own[0][:4] + own[1]
    assert [step for step, _ in metrics.curves["val_acc"].points] == [3, 7, 11, 15]
    assert (metrics.last["val_acc"], metrics.warnings) == (0.875, [])


def test_metrics_jsonl_spans_attempts_although_each_starts_it_anew(tmp_path):
    path, write = "artifacts/metrics.jsonl", WRITERS["checkpoints/metrics.jsonl"]
    first = Rank(tmp_path).write(path, write(FIRST_HALF | {30: {"loss": 9}})).live()

    metrics = Rank(tmp_path, 2).write(path, write({30: {"loss": 1}})).metrics("accuracy", others=[first])

    assert metrics.curves["loss"].points == [(10, 3), (20, 2), (30, 1)]
    assert missed(metrics, "accuracy")[0].startswith("accuracy was logged only by attempt 1")


def test_steps_that_one_file_repeats_replace_the_earlier_ones(tmp_path):
    content = b"".join(event(step, loss=loss) for step, loss in [(1, 5), (2, 9), (3, 9), (2, 4)])

    assert Rank(tmp_path).write(EVENTS, content).metrics().curves["loss"].points == [(1, 5), (2, 4)]


def test_a_value_from_steps_that_were_thrown_away_is_not_judged(tmp_path):
    before = event(10, loss=3, accuracy=0.5) + event(20, loss=2) + event(30, loss=1, accuracy=0.99)
    rank = Rank(tmp_path, 2, restored={EVENTS: before})

    metrics = rank.write(f"{EVENTS}.2", event(20, loss=2.5) + event(30, loss=2)).metrics("accuracy")

    assert (metrics.curves["accuracy"].points, metrics.last["accuracy"]) == ([(10, 0.5)], 0.5)


@every_format
def test_what_this_run_logged_before_a_restart_counts_with_a_warning(tmp_path, pattern):
    metrics = Rank(tmp_path, 2, restored=dict([file_of(pattern, FIRST_HALF)])).metrics("accuracy")

    assert missed(metrics, "accuracy") == []
    assert [each.startswith("The last attempt logged no accuracy.") for each in metrics.warnings] == [True]


@every_format
@pytest.mark.parametrize("then", ["nothing", "trains on", "copies it"])
@pytest.mark.parametrize("attempt", [1, 2])
def test_another_runs_numbers_are_drawn_and_never_judged(tmp_path, pattern, then, attempt):
    path, content = file_of(pattern, FIRST_HALF)
    rank = Rank(tmp_path, attempt, restored={path: content})
    if then == "trains on":
        rank.write(*file_of(pattern, FIRST_HALF | {30: {"loss": 1}}))
    elif then == "copies it":
        rank.write(f"artifacts/model/{path.rpartition('/')[2]}", content)

    metrics = rank.metrics("accuracy", may_inherit=True)

    assert metrics.curves["accuracy"].points == [(20, 0.97)]
    assert missed(metrics, "accuracy")[0].startswith("accuracy was logged only before")
    assert metrics.last.get("loss") == (1 if then == "trains on" else None)


@every_format
@pytest.mark.parametrize(
    ("resumed", "then", "judged"),
    [
        ({"loss": math.nan, "accuracy": 0.97}, "", ["accuracy", "loss"]),
        ({"loss": math.nan, "accuracy": 0.5}, "", ["loss"]),
        ({}, "", []),
        ({"accuracy": 0.97}, "trains on", ["loss"]),
        ({"accuracy": 0.97}, "logs nonsense", []),
    ],
)
def test_the_resumed_runs_own_last_values_count_if_nothing_new_is_logged(tmp_path, pattern, resumed, then, judged):
    diverged = {20: {"loss": math.nan, "accuracy": 0.97}}
    rank = Rank(tmp_path, restored=dict([file_of(pattern, diverged)]))
    if then == "trains on":
        rank.write(*file_of(pattern, diverged | {30: {"loss": 1}}))
    elif then:
        rank.write("artifacts/metrics.jsonl", "{'step': 30, 'accuracy': 0.1}\n")

    last = rank.metrics("accuracy", may_inherit=True, resumed=resumed).last

    assert sorted(last.keys() & {"accuracy", "loss"}) == judged


@every_format
def test_in_a_resumed_run_what_its_own_earlier_attempt_wrote_is_judged(tmp_path, pattern):
    theirs, ours = file_of(pattern, FIRST_HALF), file_of(pattern, FIRST_HALF | {30: {"loss": 1, "accuracy": 0.92}})
    first = Rank(tmp_path, restored=dict([theirs])).write(*ours).live()

    metrics = Rank(tmp_path, 2, restored=dict([ours])).metrics("accuracy", others=[first], may_inherit=True)

    assert metrics.last["accuracy"] == 0.92


@every_format
def test_the_numbers_in_a_warm_start_are_not_judged(tmp_path, pattern):
    given = Rank(tmp_path, rank=9).write(*file_of(pattern, FIRST_HALF)).results
    rank = Rank(tmp_path)
    rank.scanner.note_what_was_restored([given])

    metrics = rank.write(*file_of(pattern, FIRST_HALF | {30: {"loss": 1}})).metrics("accuracy", may_inherit=True)

    assert (metrics.last["loss"], "accuracy" in metrics.last) == (1, False)


def test_a_rank_whose_script_never_started_does_not_take_the_restored_files_for_its_own(tmp_path):
    (tmp_path / EVENTS).parent.mkdir(parents=True)
    (tmp_path / EVENTS).write_bytes(event(1, accuracy=1))
    scanner = Scanner(tmp_path, 1, 0)

    scanner.look(is_final=True)

    assert scanner.digest(is_final=True).sources == []


def test_what_a_lost_node_had_uploaded_is_drawn_and_not_judged(tmp_path):
    metrics = Metrics.of([Rank(tmp_path).write(EVENTS, event(1, accuracy=1)).live()], 1, ["accuracy"], False)

    assert (list(metrics.curves), metrics.last) == (["accuracy"], {})


def test_the_furthest_state_counts_whatever_the_names_and_times_of_the_files(tmp_path):
    rank = Rank(tmp_path).write(checkpoint(12), sample("trainer/checkpoint-12/*"))
    for path in (checkpoint(8), "artifacts/best/trainer_state.json"):
        rank.write(path, sample("trainer/checkpoint-8/*"))

    assert rank.metrics().last["step"] == 12


def test_a_training_that_starts_over_beats_a_further_restored_state(tmp_path):
    rank = Rank(tmp_path, 2, restored={checkpoint(20): state(FIRST_HALF)})

    metrics = rank.write(checkpoint(5), state({5: {"loss": 4}})).metrics("accuracy")

    assert (metrics.last, metrics.curves["loss"].points) == ({"loss": 4, "step": 5}, [(5, 4)])


@pytest.mark.parametrize("torn", [checkpoint(30), "checkpoints/trainer_state.json"])
def test_an_older_state_is_not_judged_in_place_of_a_torn_one(tmp_path, torn):
    metrics = Rank(tmp_path).write(checkpoint(20), state(FIRST_HALF)).write(torn, '{"glob').metrics("accuracy")

    assert "accuracy" in metrics.curves
    assert f"the newer {torn} cannot be read" in missed(metrics, "accuracy")[0]


def test_a_torn_older_state_only_warns(tmp_path):
    metrics = Rank(tmp_path).write(checkpoint(20), state(FIRST_HALF)).write(checkpoint(10), "{").metrics("accuracy")

    assert (missed(metrics, "accuracy"), len(metrics.warnings)) == ([], 1)


def test_a_torn_state_that_was_restored_does_not_outdate_a_new_one(tmp_path):
    rank = Rank(tmp_path, 2, restored={checkpoint(30): "{"}).write(checkpoint(20), state(FIRST_HALF))

    assert missed(rank.metrics("accuracy"), "accuracy") == []


@every_format
def test_a_file_that_the_script_deleted_keeps_its_curves_and_is_not_judged(tmp_path, pattern):
    rank = Rank(tmp_path).write(*file_of(pattern, FIRST_HALF))
    rank.live()
    shutil.rmtree(rank.results / "checkpoints")

    metrics = rank.metrics("accuracy")

    assert metrics.curves["loss"].points == [(10, 3), (20, 2)]
    assert "the script deleted that file" in missed(metrics, "accuracy")[0]


def test_when_the_trainer_keeps_only_its_best_checkpoint_that_is_judged_and_the_curve_stays_whole(tmp_path):
    rank = Rank(tmp_path)
    for step in (4, 8, 12):
        rank.write(checkpoint(step), sample(f"trainer/checkpoint-{step}/*")).live()
    for step in (8, 12):
        (rank.results / checkpoint(step)).unlink()

    metrics = rank.metrics()

    assert (metrics.last["step"], metrics.curves["loss"].last[0]) == (4, 12)


@pytest.mark.parametrize(
    ("name", "is_red_in_metrics_jsonl", "is_red_elsewhere"),
    [
        *((name, True, True) for name in ("loss", "eval_loss", "Loss/train", "lm loss", "valLoss", "logloss")),
        *((name, True, False) for name in ("f1", "eval_precision", "upgrade_norm", "weight_norm")),
        *(
            (name, False, False)
            for name in ("grad_norm", "train/grad_norm", "grad-norm", "gradNorm", "gnorm", "grad_2.0_norm_total")
        ),
    ],
)
def test_which_last_nan_is_red_and_which_only_warns(tmp_path, name, is_red_in_metrics_jsonl, is_red_elsewhere):
    files = [
        ("artifacts/metrics.jsonl", f'{{"{name}": NaN}}', is_red_in_metrics_jsonl),
        ("artifacts/metrics.csv", f"step,{name}\n1,nan\n", is_red_elsewhere),
        (checkpoint(1), state({1: {name: math.nan}}), is_red_elsewhere),
        (EVENTS, event(1, **{name: math.nan}), is_red_elsewhere),
    ]
    for number, (path, content, has_failed) in enumerate(files):
        rank = Rank(tmp_path, rank=number).write(path, content)

        metrics = rank.metrics()

        assert math.isnan(metrics.last[name])
        assert (missed(metrics), len(metrics.warnings)) == (([f"{name} ended as NaN."], 0) if has_failed else ([], 1))
        assert missed(rank.metrics(name), name) == [f"{name} ended as NaN."]
