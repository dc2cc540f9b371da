"""The Pulumi program of one slice."""

import json
import os

from pulumi import dynamic

from mayfly_rack import api


class Slices(dynamic.ResourceProvider):
    def create(self, props):
        metadata = {"name": props["name"], "labels": props["labels"]}
        api.call(json.loads(os.environ["RACK"]), "POST", json={"metadata": metadata})
        return dynamic.CreateResult(props["name"], {})

    def delete(self, name, _):
        api.call(json.loads(os.environ["RACK"]), "DELETE", f"/{name}")


class Slice(dynamic.Resource):
    pass


def program(*, name, labels):
    Slice(Slices(), name, {"name": name, "labels": labels})
