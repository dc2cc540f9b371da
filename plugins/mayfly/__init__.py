"""GPUs that exist only while they train."""

__version__ = "0.1.0"
