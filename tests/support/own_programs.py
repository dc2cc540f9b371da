"""A user's own Pulumi programs, and what they need to run."""

import json

from tests.standins.google.project import PROJECT
from tests.support import CHECKOUT

CLUSTER = CHECKOUT / "tests/standins/own_programs/cluster"
ON_ITS_CLOUD = {
    "target": "pulumi",
    "program": str(CLUSTER),
    "config": {"zone": "us-central1-a"},
    "conn_id": "own_cloud",
}


def connection_to(google):
    key = json.dumps(google.connection["extra"]["keyfile_dict"])
    return {"conn_type": "pulumi", "extra": {"env": {"GOOGLE_CREDENTIALS": key, "GOOGLE_PROJECT": PROJECT}}}


def delete_by_hand(google):
    """What a person does in the cloud's console."""
    for each in list(google.store.values()):
        with google.lock:
            google.running.wait_until_idle(each.id)
        google.stop_kubernetes(each)
        google.remove(each.id)
