"""How a stand-in says no. Each cloud puts it in its own words on the way out."""


class Refusal(Exception):
    """Without a status it is the Pulumi provider's own objection, and no API was called."""

    def __init__(self, status, code, message, *, reason=None, details=(), headers=None):
        super().__init__(message)
        self.status, self.code, self.message = status, code, message
        self.reason, self.details, self.headers = reason, list(details), headers or {}


def provider_requires(condition, message):
    if not condition:
        raise Refusal(None, None, message)
