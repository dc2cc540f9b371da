"""Checkpoints in storage. These modules also run in the pods. docs/recovery.md gives the rules."""
