"""A stand-in for Google Cloud, with the one project `acme-ml`."""

from tests.standins.google.cloud import Google

__all__ = ["Google"]
