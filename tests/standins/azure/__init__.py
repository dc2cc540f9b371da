"""A stand-in for Azure, with one tenant and one subscription."""

from tests.standins.azure.cloud import Azure

__all__ = ["Azure"]
