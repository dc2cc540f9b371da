"""The gang: one pod a node, which start together and fail together."""
