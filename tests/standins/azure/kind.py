"""What every ARM resource shares: a group, a region, tags and a rule for its name."""

import re

from tests.standins.azure import errors
from tests.standins.azure.errors import require
from tests.standins.azure.subscription import REGIONS, group_id, region_name
from tests.standins.kinds import Kind
from tests.standins.refusal import Refusal


def validate_tags(tags):
    require(len(tags) <= 50, f"Too many tags ({len(tags)}). The limit is 50.", "InvalidTag")
    require(len({key.lower() for key in tags}) == len(tags), "Tag names ignore case, and must differ.", "InvalidTag")
    for key, value in tags.items():
        require(
            re.fullmatch(r"[^<>%&\\?/\x00-\x1f]{1,512}", key),
            f"The tag name '{key}' is too long or has reserved characters '<,>,%,&,\\,?,/' or control characters.",
            "InvalidTagNameCharacters",
        )
        require(
            not key.lower().startswith(("microsoft", "azure", "windows")),
            f"The tag name '{key}' has a reserved prefix.",
            "ReservedTagNameNotAllowed",
        )
        require(len(value) <= 256, f"The value of tag '{key}' is longer than 256 characters.", "InvalidTagValueLength")


class ArmKind(Kind):
    arm_type = ""
    name_pattern, name_error = "", "InvalidParameter"
    parent_key = None  # names the resource that this one lies in
    is_regional = True
    updatable = frozenset({"tags"})

    def admit(self, verb, properties):
        self.cloud.admit(verb, self.arm_type, properties["subscription"])

    def id_of(self, properties):
        return f"{self.parent_id(properties)}/{self.path_in_parent()}/{properties[self.name_key]}"

    def path_in_parent(self):
        return self.arm_type.split("/", 2)[2] if self.parent_key else f"providers/{self.arm_type}"

    def parent_id(self, properties):
        group = group_id(properties["resourceGroupName"])
        if not self.parent_key:
            return group
        return f"{group}/providers/{'/'.join(self.arm_type.split('/')[:2])}/{properties[self.parent_key]}"

    def parent(self, properties):
        name = properties["resourceGroupName"]
        if not (group := self.cloud.find(group_id(name))):
            raise errors.group_not_found(name)
        if group.status == "Deleting":
            message = f"The resource group '{name}' is in deprovisioning state and cannot perform this operation."
            raise Refusal(409, "ResourceGroupBeingDeleted", message)
        if not (parent := self.cloud.find(self.parent_id(properties))):
            raise errors.not_found(self.parent_id(properties), "ParentResourceNotFound")
        return parent

    def region(self, properties):
        """The provider takes the group's where none is given."""
        return region_name(properties.get("location") or self.parent(properties).properties["location"])

    def validate(self, properties):
        self.parent(properties)
        name = properties[self.name_key]
        message = f"The name '{name}' is not valid for {self.arm_type}. It must match {self.name_pattern}."
        require(re.fullmatch(self.name_pattern, name), message, self.name_error)
        validate_tags(properties.get("tags", {}))
        if self.is_regional:
            require(
                self.region(properties) in REGIONS,
                f"The provided location '{self.region(properties)}' is not available for {self.arm_type}.",
                "LocationNotAvailableForResourceType",
            )

    def add(self, properties, *, record=True):
        resource = super().add(properties, record=record)
        resource.status = "Succeeded"
        resource.outputs["name"] = resource.name
        if self.is_regional:
            resource.outputs["location"] = self.region(properties)
        return resource

    def delete(self, resource, state):
        if operation := self.begin_delete(resource):
            self.cloud.running.wait(operation)

    def begin_delete(self, resource, *, polled=False):
        """Returns the operation, if it is a long one."""
        self.cloud.remove(resource.id)

    def arm_properties(self, resource):
        return resource.outputs

    def document(self, resource):
        """As a GET returns it."""
        document = {"id": resource.id, "name": resource.name, "type": self.arm_type}
        document |= {key: value for key in ("tags", "managedBy", "sku") if (value := resource.properties.get(key))}
        document |= {key: value for key in ("location", "identity") if (value := resource.outputs.get(key))}
        return document | {"properties": self.arm_properties(resource) | {"provisioningState": resource.status}}


class SlowToDelete(ArmKind):
    def begin_delete(self, resource, *, polled=False):
        running = self.cloud.running
        if self.cloud.faults.strikes("busy"):
            message = f"Operation is not allowed because there's an in progress operation on {resource.name}."
            raise Refusal(409, "OperationNotAllowed", message)
        earlier = running.running_within(resource.id)
        if same := [each for each in earlier if (each.verb, each.subject) == ("delete", resource.id)]:
            return same[0]
        self.require_deletable(resource)
        resource.status = "Deleting"

        def work():
            with self.cloud.lock:
                self.cloud.lock.wait_for(lambda: all(operation.ended for operation in earlier))
            self.tear_down(resource)

        return running.start("delete", resource, work, polled=polled)

    def require_deletable(self, resource):
        pass

    def tear_down(self, resource):
        """Runs without the lock."""
        self.cloud.remove(resource.id)
