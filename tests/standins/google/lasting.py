"""What runs share: services, buckets, service accounts and grants."""

import re

from tests.standins.google import errors
from tests.standins.google.errors import require
from tests.standins.google.kind import GoogleKind
from tests.standins.google.labels import validate_labels
from tests.standins.google.pools import values_at
from tests.standins.google.project import CALLER, NUMBER, PROJECT, WORKLOAD_POOL, ZONES
from tests.standins.refusal import Refusal, provider_requires

_FEDERATED = re.compile(
    r"principal(?:Set)?://iam\.googleapis\.com/projects/([^/]+)/locations/global/workloadIdentityPools/([^/]+)/(.+)"
)


def account_id(email):
    return f"projects/{PROJECT}/serviceAccounts/{email}"


class Service(GoogleKind):
    token, sdk_class = "gcp:projects/service:Service", "pulumi_gcp.projects:Service"
    updatable = frozenset({"disableOnDestroy", "disableDependentServices", "deletionPolicy"})

    def admit(self, verb, properties):
        action = {"get": "list", "delete": "disable"}.get(verb, "enable")
        self.cloud.admit(verb, f"serviceusage.services.{action}", self.project_in(properties))

    def id_of(self, properties):
        return f"{PROJECT}/{properties['service']}"

    def validate(self, properties):
        service = properties["service"]
        require(re.fullmatch(r"[a-z0-9-]+\.googleapis\.com", service), f"Not found or permission denied for {service}.")

    def create(self, properties):
        self.cloud.enabled_services.add(properties["service"])
        self.add(properties)

    def adopts_what_exists(self, properties):
        return True


class Bucket(GoogleKind):
    token, sdk_class = "gcp:storage/bucket:Bucket", "pulumi_gcp.storage:Bucket"
    name_key, permissions = "name", "storage.buckets"
    updatable = frozenset(
        {"labels", "forceDestroy", "lifecycleRules", "versioning", "softDeletePolicy", "storageClass"}
        | {"uniformBucketLevelAccess", "publicAccessPrevention", "deletionPolicy"}
    )

    def id_of(self, properties):
        return properties["name"]

    def validate(self, properties):
        name, location = properties["name"], properties["location"].lower()
        well_formed = re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]", name)
        require(well_formed and not name.startswith("goog") and "google" not in name, f"Invalid bucket name: '{name}'")
        require(location in ("us", "eu", "asia", *ZONES), "The specified location constraint is not valid.")
        require(properties.get("publicAccessPrevention") in (None, "enforced", "inherited"), "Invalid argument.")
        validate_labels(properties.get("labels", {}))

    def outputs(self, resource):
        return {"url": f"gs://{resource.id}", "selfLink": f"https://www.googleapis.com/storage/v1/b/{resource.id}"}


class Account(GoogleKind):
    token, sdk_class = "gcp:serviceaccount/account:Account", "pulumi_gcp.serviceaccount:Account"
    name_key, permissions = "accountId", "iam.serviceAccounts"
    updatable = frozenset({"displayName", "description", "disabled", "createIgnoreAlreadyExists", "deletionPolicy"})

    def check(self, properties):
        pattern = "^[a-z](?:[-a-z0-9]{4,28}[a-z0-9])$"
        for name in values_at(properties, "accountId"):
            provider_requires(re.match(pattern, name), f'"account_id" ("{name}") doesn\'t match regexp "{pattern}"')

    def id_of(self, properties):
        return account_id(f"{properties['accountId']}@{PROJECT}.iam.gserviceaccount.com")

    def outputs(self, resource):
        return {"email": resource.name, "member": f"serviceAccount:{resource.name}", "name": resource.id}

    def adopts_what_exists(self, properties):
        return properties.get("createIgnoreAlreadyExists", False)


class _Grant(GoogleKind):
    sets_policy, needs_project = True, False

    def target(self, properties):
        raise NotImplementedError

    def id_of(self, properties):
        return f"{self.target(properties)}/{properties['role']}/{properties['member']}"

    def adopts_what_exists(self, properties):
        return True

    def validate(self, properties):
        self.target(properties)
        role, member = properties["role"], properties["member"]
        require(
            re.fullmatch(r"(projects/[^/]+/)?roles/[\w.]+", role), f"Role {role} is not supported for this resource."
        )
        if federated := _FEDERATED.fullmatch(member):
            self._require_pool(federated[2], federated[1] == NUMBER)  # the project's id will not do
            is_one = member.startswith("principal:")
            form = r"subject/ns/[^/]+/sa/[^/]+" if is_one else r"namespace/[^/]+|kubernetes\.cluster/.+|\*"
            require(re.fullmatch(form, federated[3]), f"The member {member} is of an unknown type.")
        elif kubernetes := re.fullmatch(r"serviceAccount:(.+\.svc\.id\.goog)\[[^/]+/[^/]+\]", member):
            self._require_pool(kubernetes[1])
        else:
            require(
                re.fullmatch(r"(serviceAccount|user|group):\S+@\S+", member),
                f"The member {member} is of an unknown type.",
            )
            email = member.partition(":")[2]
            if email.endswith(f"@{PROJECT}.iam.gserviceaccount.com") and email != CALLER:
                require(self.cloud.find(account_id(email)), f"Service account {email} does not exist.")

    def _require_pool(self, pool, in_this_project=True):
        # GKE makes the pool with the project's first cluster that uses it, and never deletes it.
        require(
            in_this_project and pool == WORKLOAD_POOL and self.cloud.has_workload_pool,
            f"Identity Pool does not exist ({pool}). Please check that you specified a valid resource name as returned "
            "in the `name` attribute in the configuration API.",
        )


class BucketGrant(_Grant):
    token, sdk_class = "gcp:storage/bucketIAMMember:BucketIAMMember", "pulumi_gcp.storage:BucketIAMMember"
    permissions = "storage.buckets"

    def target(self, properties):
        if not (bucket := self.cloud.find(properties["bucket"].removeprefix("b/"))):
            raise Refusal(404, "NOT_FOUND", "The specified bucket does not exist.")
        if _FEDERATED.fullmatch(properties["member"]):
            require(
                bucket.properties.get("uniformBucketLevelAccess"),
                "Federated identities need uniform bucket-level access to be enabled on the bucket.",
            )
        return f"b/{bucket.id}"


class AccountGrant(_Grant):
    token, sdk_class = "gcp:serviceaccount/iAMMember:IAMMember", "pulumi_gcp.serviceaccount:IAMMember"
    permissions = "iam.serviceAccounts"

    def target(self, properties):
        account = properties["serviceAccountId"]
        provider_requires(account.startswith("projects/"), f'"service_account_id" ("{account}") must be a full name')
        if not self.cloud.find(account) and account != account_id(CALLER):
            raise errors.not_found(account)
        return account


class ProjectGrant(_Grant):
    token, sdk_class = "gcp:projects/iAMMember:IAMMember", "pulumi_gcp.projects:IAMMember"
    permissions, needs_project = "resourcemanager.projects", True

    def target(self, properties):
        return PROJECT
