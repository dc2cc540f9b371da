"""What every type of the gcp provider shares."""

from tests.standins.google.project import PROJECT
from tests.standins.kinds import Kind
from tests.standins.refusal import provider_requires


class GoogleKind(Kind):
    permissions = ""  # the stem of one, or with `sets_policy` all of it
    sets_policy = False
    needs_project = True

    def with_defaults(self, properties, config):
        if not self.needs_project:
            return properties
        project = properties.get("project") or config["project"]
        provider_requires(project, "project: required field is not set")
        return properties | {"project": project}

    def admit(self, verb, properties):
        permission = f"{self.permissions}.{verb}"
        if self.sets_policy:
            permission = f"{self.permissions}.{'get' if verb == 'get' else 'set'}IamPolicy"
        self.cloud.admit(verb, permission, self.project_in(properties))

    def project_in(self, properties):
        return (self.needs_project and properties.get("project")) or PROJECT
