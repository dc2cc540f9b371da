import pulumi
from kubeconfig import kubeconfig_of
from pulumi_gcp import container

config, run = pulumi.Config(), pulumi.Config("mayfly")
cluster = container.Cluster(
    "training",
    location=config.require("zone"),
    initial_node_count=run.require_int("num_nodes"),
    node_config={"machine_type": "e2-standard-4"},
    resource_labels=run.require_object("labels") | {"stack": pulumi.get_stack()},
    deletion_protection=False,
)
authority = cluster.master_auth.cluster_ca_certificate
pulumi.export("kubeconfig", pulumi.Output.all(cluster.endpoint, authority).apply(lambda both: kubeconfig_of(*both)))
