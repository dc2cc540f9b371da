"""Would a pod fit on a node? The scheduler's rules, in its order and its words."""

from collections import Counter
from dataclasses import dataclass, field

from kubernetes.utils import parse_quantity

_ON_EVERY_NODE = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass
class Room:
    """A node, real or imagined, with the pods that are on it or are meant for it."""

    labels: dict[str, str]
    taints: list[dict]
    resources: dict[str, int]
    pods: list[dict] = field(default_factory=list)

    @classmethod
    def new_in(cls, pool):
        return cls(_ON_EVERY_NODE | pool.labels, pool.taints, pool.resources)

    def objection(self, pod):
        spec = pod["spec"]
        for taint in self.taints:
            if taint["effect"] != "PreferNoSchedule" and not _tolerates(spec, taint):
                return f"node(s) had untolerated taint {{{taint['key']}: {taint.get('value', '')}}}"
        if not _selects(spec, self.labels):
            return "node(s) didn't match Pod's node affinity/selector"
        taken = sum(map(_extended_resources, self.pods), Counter())
        for name, amount in _extended_resources(pod).items():
            if taken[name] + amount > self.resources.get(name, 0):
                return f"Insufficient {name}"
        if any(_repels(pod, other) or _repels(other, pod) for other in self.pods):
            return "node(s) didn't match pod anti-affinity rules"
        return None


def _tolerates(spec, taint):
    return any(
        toleration.get("key", taint["key"]) == taint["key"]
        and toleration.get("effect", taint["effect"]) == taint["effect"]
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
        for toleration in spec.get("tolerations", [])
    )


def _selects(spec, labels):
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED)
    name = {"metadata.name": labels.get("kubernetes.io/hostname")}  # a node that is only imagined has none
    return spec.get("nodeSelector", {}).items() <= labels.items() and any(
        _matches(term, labels) and _matches({"matchExpressions": term.get("matchFields", [])}, name)
        for term in (required["nodeSelectorTerms"] if required else [{}])
    )


def _repels(pod, other):
    return any(
        term["topologyKey"] == "kubernetes.io/hostname"
        and "labelSelector" in term
        and other["metadata"]["namespace"] in term.get("namespaces", [pod["metadata"]["namespace"]])
        and _matches(term["labelSelector"], other["metadata"].get("labels", {}))
        for term in pod["spec"].get("affinity", {}).get("podAntiAffinity", {}).get(_REQUIRED, [])
    )


def _matches(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        _holds(rule["operator"], labels.get(rule["key"]), rule.get("values", []))
        for rule in selector.get("matchExpressions", [])
    )


def _holds(operator, value, values):
    if operator in ("Gt", "Lt"):
        return (value or "").isdigit() and (int(value) - int(values[0])) * (1 if operator == "Gt" else -1) > 0
    found = value in values if operator in ("In", "NotIn") else value is not None
    return found == (operator in ("In", "Exists"))


def _extended_resources(pod):
    together, at_most = Counter(), Counter()
    for container in pod["spec"].get("initContainers", []):
        if container.get("restartPolicy") == "Always":
            together += _asked_by(container)
        else:
            at_most |= together + _asked_by(container)
    return sum(map(_asked_by, pod["spec"]["containers"]), together) | at_most


def _asked_by(container):
    limits = container.get("resources", {}).get("limits", {})
    return Counter({name: parse_quantity(amount) for name, amount in limits.items() if "/" in name})
