"""The one subscription, its service principal and its regions."""

TENANT = "7e9a0000-0000-4000-8000-000000000001"
SUBSCRIPTION = "5b5c0000-0000-4000-8000-000000000002"
CLIENT = "c11e0000-0000-4000-8000-000000000003"
CALLER = "0b1e0000-0000-4000-8000-000000000004"  # the service principal's object id
SECRET = "stand-in~client.secret"
SCOPE = f"/subscriptions/{SUBSCRIPTION}"

_REGIONS = """
    eastus eastus2 westus westus2 westus3 centralus northcentralus southcentralus westcentralus canadacentral canadaeast
    brazilsouth mexicocentral northeurope westeurope uksouth ukwest francecentral germanywestcentral swedencentral
    norwayeast switzerlandnorth polandcentral italynorth spaincentral eastasia southeastasia japaneast japanwest
    koreacentral centralindia southindia australiaeast australiasoutheast uaenorth qatarcentral southafricanorth
"""
REGIONS = _REGIONS.split()
WITHOUT_ZONES = {"westus", "northcentralus", "westcentralus", "canadaeast", "ukwest", "australiasoutheast"}


def group_id(name):
    return f"{SCOPE}/resourceGroups/{name}"


def region_name(location):
    """ARM takes `East US` too."""
    return location.replace(" ", "").lower()
