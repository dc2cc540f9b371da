"""Google's rules for the labels of a cloud resource."""

import re

from tests.standins.google.errors import require


def validate_labels(labels):
    require(len(labels) <= 64, "A resource can have at most 64 labels.")
    for key, value in labels.items():
        require(
            re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key),
            f"Invalid field 'resource_labels.key': \"{key}\". It must start with a lowercase letter, contain only "
            "lowercase letters, numeric characters, underscores and dashes, and be at most 63 characters long.",
        )
        require(
            re.fullmatch(r"[a-z0-9_-]{0,63}", value),
            f"Invalid field 'resource_labels.value': \"{value}\". It must only contain lowercase letters, numeric "
            "characters, underscores and dashes, and be at most 63 characters long.",
        )
