"""Runs' files in storage. What `POD_CODE` names also runs in the pods, on the standard library alone."""
