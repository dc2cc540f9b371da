import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mayfly.errors import BadInputError
from mayfly.job import JobFile
from mayfly.job.gate import Gate
from mayfly.lifecycle.record import Latest
from mayfly.lifecycle.step.gate import judge
from mayfly.lifecycle.step.metrics import Metrics
from mayfly.metrics.jsonl import parse
from mayfly.records import now
from tests.support.metrics import Rank

pytestmark = pytest.mark.unit


def read(tmp_path, content, *wanted):
    return Rank(tmp_path).write("artifacts/metrics.jsonl", content).metrics(*wanted)


def gates_of(tmp_path, text):
    (tmp_path / "job.yaml").write_text(f"run: x\n{text}\n")
    return JobFile(tmp_path / "job.yaml").job().gate


def test_each_metric_counts_with_its_last_value(tmp_path):
    lines = [
        '{"step": 1, "loss": 2, "val": {"accuracy": 0.5}, "note": "warm-up", "done": false}',
        "",
        '{"step": 5, "loss": "1e-1"}',
    ]

    metrics = read(tmp_path, "\ufeff" + "\r\n".join(lines))

    assert (metrics.last, metrics.warnings) == ({"step": 5, "loss": 0.1, "val.accuracy": 0.5}, [])
    assert (metrics.curves["loss"].axis, metrics.curves["loss"].points) == ("step", [(1, 2), (5, 0.1)])


@pytest.mark.parametrize(
    "broken", [b'{"loss": 0.', b"[1]", b"loss=3", b"\xff\xfe\x00", b"[" * 10**5, b"x" * 3 * 2**20], ids=len
)
def test_a_broken_line_is_skipped_with_a_warning(tmp_path, broken):
    metrics = read(tmp_path, b'{"loss": 2}\n' + broken + b'\n{"accuracy": 1}\n')

    assert metrics.last == {"loss": 2, "accuracy": 1}
    assert metrics.warnings == ["artifacts/metrics.jsonl: line 2 is not a JSON object, and was skipped."]


@pytest.mark.parametrize("spelling", ["NaN", "nan", '"nan"', "-nan", '"tensor(nan)"', 'nan, "by_class": [nan, 1]'])
def test_no_spelling_of_nan_lets_the_last_good_value_stand(tmp_path, spelling):
    assert math.isnan(read(tmp_path, f'{{"loss": 1}}\n{{"loss": {spelling}, "step": 2}}').last["loss"])


@pytest.mark.parametrize("spelling", ["null", '"n/a"', "[1]"])
def test_a_gated_metric_that_ends_without_a_number_counts_as_nan_and_no_other_does(tmp_path, spelling):
    lines = [{"loss": "1", "accuracy": spelling, "lr": "3"}, {"loss": spelling, "accuracy": "2", "lr": spelling}]
    text = "\n".join("{" + ", ".join(f'"{name}": {value}' for name, value in each.items()) + "}" for each in lines)

    metrics = read(tmp_path, text, "loss", "accuracy")

    assert metrics.last == pytest.approx({"loss": math.nan, "accuracy": 2, "lr": 3}, nan_ok=True)
    assert ["the last loss is null or not a number" in each for each in metrics.warnings] == [True]


@pytest.mark.parametrize(
    "printed",
    [
        "\"tensor(0.25, device='cuda:0')\"",
        '"tensor([0.25])"',
        "tensor(0.25)",
        "tensor([0.2500], device='cuda:0', grad_fn=<MeanBackward0>)",
        "np.float32(0.25)",
    ],
)
def test_a_printed_tensor_is_its_number(tmp_path, printed):
    assert read(tmp_path, f'{{"loss": 9}}\n{{"loss": {printed}, "step": 2}}').last == {"loss": 0.25, "step": 2}


def test_a_nan_counts_however_many_metrics_come_before_it(tmp_path):
    row = {f"class-{number}": 0 for number in range(500)} | {"loss": math.nan}

    assert math.isnan(read(tmp_path, json.dumps(row)).last["loss"])


JSON = st.recursive(st.floats() | st.integers() | st.text(), lambda each: st.dictionaries(st.text(), each))


@pytest.mark.slow
@given(noise=st.binary(), value=JSON, loss=st.floats(allow_nan=False))
def test_any_line_gives_numbers_or_is_broken(noise, value, loss):
    beside_a_loss = parse(json.dumps({"other": value, "train": {"loss": loss}}).encode())

    assert beside_a_loss["train.loss"] == loss
    assert (parse(json.dumps(value).encode()) is None) == (not isinstance(value, dict))
    assert all(isinstance(each, float | None) for each in (*beside_a_loss.values(), *(parse(noise) or {}).values()))


def test_a_long_file_gives_a_thinned_curve_with_its_ends(tmp_path):
    points = (
        read(tmp_path, "".join(f'{{"step": {step}, "loss": {-step}}}\n' for step in range(5000))).curves["loss"].points
    )

    assert (points[0], points[-1]) == ((0, 0), (4999, -4999))
    assert 500 <= len(points) <= 1001


def test_the_gates_metric_is_read_however_many_come_before_it(tmp_path):
    metrics = read(tmp_path, json.dumps({f"layer-{number}": 0 for number in range(500)} | {"accuracy": 1}), "accuracy")

    assert (metrics.last["accuracy"], len(metrics.last), len(metrics.warnings)) == (1, 101, 1)


@pytest.mark.parametrize(
    ("bounds", "value", "passed", "finding"),
    [
        ({"min": 0.95}, 0.95, True, "m is 0.95, not below the gate's min of 0.95."),
        ({"min": 0.95}, 0.9, False, "m is 0.9, below the gate's min of 0.95."),
        ({"min": 0.95}, 0.94999999, False, "m is 0.94999999, below the gate's min of 0.95."),
        ({"min": 0}, -1, False, "m is -1, below the gate's min of 0."),
        ({"max": 0}, 1, False, "m is 1, above the gate's max of 0."),
        ({"min": 0}, math.inf, False, "m ended as infinite."),
        ({"max": 1}, math.nan, False, "m ended as NaN."),
        ({"min": "latest"}, 0.8, True, "m is 0.8, not below the 0.8 of before."),
        ({"min": "latest"}, 0.7, False, "m is 0.7, below the 0.8 of before."),
        ({"max": "latest"}, 0.9, False, "m is 0.9, above the 0.8 of before."),
        ({"min": "latest", "tolerance": 0.1}, 0.7, True, "m is 0.7, not more than 0.1 below the 0.8 of before."),
        ({"min": "latest", "tolerance": 0.1}, 0.6, False, "m is 0.6, more than 0.1 below the 0.8 of before."),
    ],
)
def test_a_value_is_held_against_its_bound(bounds, value, passed, finding):
    latest = Latest(run="before", ended=now(), metrics={"m": 0.8})

    [check] = judge([Gate(metric="m", **bounds)], Metrics(last={"m": value}), latest)

    assert (check.passed, check.finding) == (passed, finding)


@pytest.mark.parametrize(
    ("metrics", "said"),
    [({}, "the run left no metrics"), ({"acuracy": 1}, "Did you mean `acuracy`?"), ({"loss": 1}, "It has: loss.")],
)
def test_a_metric_that_never_appears_misses_the_gate(metrics, said):
    [check] = judge([Gate(metric="accuracy", min="latest")], Metrics(last=metrics), None)

    assert not check.passed
    assert check.finding.startswith("accuracy never appeared")
    assert said in check.finding


def test_a_gate_is_one_mapping_or_a_list(tmp_path):
    assert gates_of(tmp_path, "gate: {metric: accuracy, min: 9.5e-1}") == [Gate(metric="accuracy", min=0.95)]
    assert [
        str(each) for each in gates_of(tmp_path, "gate:\n- {metric: a, max: Latest}\n- {metric: b, min: 0, max: 1}")
    ] == [
        "a is at most the latest successful run's",
        "b is at least 0 and at most 1",
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("gate: {metric: a}", "give `min` or `max`"),
        ("gate: {metric: a, min: 95%}", "'95%' is not a bound"),
        ("gate: {metric: a, min: .nan}", "is not a bound"),
        ("gate: {metric: a, min: 2, max: 1}", "no run could pass"),
        ("gate: {metric: a, mni: 2}", "Did you mean `min`"),
        ("gate: {metric: a, min: 2, tolerance: 1}", "`tolerance` goes with"),
        ("alerts: {email: nobody}", "'nobody' is not an email address"),
        ("alerts: {slack: '#ml'}", "Slack Incoming Webhook connection"),
    ],
)
def test_a_gate_or_an_alert_that_cannot_work_is_refused_with_its_line(tmp_path, text, said):
    with pytest.raises(BadInputError, match=r"job\.yaml:2: ") as refusal:
        gates_of(tmp_path, text)
    assert said in str(refusal.value)
