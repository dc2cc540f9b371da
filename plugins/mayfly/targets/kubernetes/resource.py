"""The Pulumi resource `mayfly:kubernetes:Namespace`, which `targets/plugin.py` serves. Its id is its name."""

import json
import os
from typing import Any

from mayfly.targets.common.namespaces import Namespaces
from mayfly.targets.kubernetes.adapter import KUBECONFIG_VARIABLE


def create(inputs: dict[str, Any]) -> tuple[str, dict[str, str]]:
    _namespaces().create(inputs["name"], inputs["labels"])
    return inputs["name"], {}


def exists(resource_id: str) -> bool:
    return _namespaces().exists(resource_id)


def delete(resource_id: str) -> None:
    _namespaces().delete(resource_id)


def _namespaces() -> Namespaces:
    return Namespaces(lambda: dict(json.loads(os.environ[KUBECONFIG_VARIABLE])))
