"""Follows one rank's checkpoint folder, and tells where its saves end."""
