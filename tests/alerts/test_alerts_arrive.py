"""Airflow's real notifiers, against servers on loopback."""

import html

import pytest

from mayfly import alerts
from mayfly.airflow.connections import in_a_command
from mayfly.alerts import channels
from mayfly.alerts.messages import Alert
from mayfly.errors import UnreachableError
from mayfly.state.leases import LeaseStore
from tests.support import make_lease
from tests.support.inbox import WEBHOOK_SECRET, inbox

pytestmark = pytest.mark.integration

ODD = "<b>&amp;</b> {{ 1 + 1 }} <!channel> *é模型*"


@pytest.fixture
def received(monkeypatch):
    with inbox() as received:
        team = {"MAYFLY_ALERT_EMAIL": "a@example.com, b@example.com", "MAYFLY_ALERT_SLACK": "slack_ml"}
        for name, value in (received.variables | team).items():
            monkeypatch.setenv(name, value)
        with in_a_command():
            yield received


def test_a_users_text_arrives_as_text(received):
    alert = Alert(
        title=f"{ODD}\nBcc: c@example.com", cause=ODD + "x" * 9000, cost="$3", next_step="Go.", link="http://a/b"
    )

    for channel in channels.channels_of(None):
        channels.send(alert, channel)

    [mail], [post] = received.mails, received.posts
    assert (mail["To"], mail["Bcc"]) == ("a@example.com, b@example.com", None)
    assert mail["Subject"] == f"[Mayfly] {ODD} Bcc: c@example.com"
    assert html.escape(alert.cause) in mail.get_body().get_content()
    cause, cost, step = (block["text"] for block in post["blocks"][1:4])
    assert (cause["type"], cost["text"], step["text"]) == ("plain_text", "Cost: $3", "Next step: Go.")
    assert cause["text"].startswith(f"Cause: {ODD}")
    assert len(cause["text"]) <= 3000, "Slack refuses more"
    assert "<!channel>" not in post["text"]


@pytest.mark.slow
def test_idle_gpus_are_told_once_and_not_for_a_job_that_stops_itself(received):
    for lease in (idle := make_lease("one"), make_lease("two", min_gpu_utilization={"percent": 5})):
        LeaseStore().add(lease)
        for _ in range(2):
            alerts.notify_idle_gpus(lease.run)

    [mail] = received.mails
    assert mail["Subject"].endswith("its GPUs are doing nothing")
    assert f"mayfly stacks {idle.run}" in mail.get_body().get_content()


@pytest.mark.slow
def test_a_server_that_refuses_is_an_error_without_the_secret(received):
    received.refuses = True

    for channel, said in zip(channels.channels_of(None), ("not today", "no_service"), strict=True):
        with pytest.raises(UnreachableError, match=said) as error:
            channels.send(Alert(title="t", cause="c", cost="c", next_step="n"), channel)
        assert WEBHOOK_SECRET not in str(error.value)


@pytest.mark.slow
def test_doctor_sends_a_trial_and_names_what_is_missing(received, mayfly):
    said = mayfly("doctor", "--send-alert", code=1, MAYFLY_ALERT_SLACK="slack_ml,absent")

    assert "a test alert went out as mail to a@example.com, b@example.com" in said
    assert "Alerts cannot go out as Slack by absent." in said
    assert (len(received.about("Alerts arrive here")), len(received.posts)) == (1, 1)
