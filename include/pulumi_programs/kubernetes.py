"""A namespace on a cluster that exists already. The resource is served by `pulumi-resource-mayfly`."""

import pulumi


def program(*, name: str, labels: dict[str, str]) -> None:
    pulumi.CustomResource("mayfly:kubernetes:Namespace", name, {"name": name, "labels": labels})
    pulumi.export("name", name)
