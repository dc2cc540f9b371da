"""Resource groups."""

from tests.standins.azure.errors import require
from tests.standins.azure.kind import SlowToDelete
from tests.standins.azure.subscription import group_id


class ResourceGroup(SlowToDelete):
    token, sdk_class = "azure-native:resources:ResourceGroup", "pulumi_azure_native.resources:ResourceGroup"
    arm_type, label = "Microsoft.Resources/resourceGroups", "group"
    name_key, name_pattern, name_error = "resourceGroupName", r"[-\w.()]{0,89}[-\w()]", "InvalidResourceGroup"

    def with_defaults(self, properties, config):
        return {"location": config["location"]} | properties if config["location"] else properties

    def id_of(self, properties):
        return group_id(properties["resourceGroupName"])

    def parent(self, properties):
        require("location" in properties, "The location property is required for this definition.", "LocationRequired")

    def create(self, properties):
        self.cloud.running.wait(self.cloud.running.start("create", self.add(properties), lambda: None))

    def arm_properties(self, resource):
        return {}

    def tear_down(self, resource):
        with self.cloud.lock:
            inside = [each for key, each in self.cloud.store.items() if key.startswith(f"{resource.id.lower()}/")]
        for cluster in [each for each in inside if each.kind.label == "cluster"]:
            cluster.kind.tear_down(cluster)
        self.cloud.remove(resource.id)
