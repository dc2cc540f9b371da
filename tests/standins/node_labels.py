"""Kubernetes' own syntax for labels and taints, which both clouds check when a pool is made."""

import re

_NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


def is_well_formed(key, value):
    return bool(re.fullmatch(rf"([a-z0-9]([a-z0-9.-]*[a-z0-9])?/)?{_NAME}", key) and re.fullmatch(f"({_NAME})?", value))


def is_under(key, *domains):
    return "/" in key and any(f".{key.partition('/')[0]}".endswith(f".{domain}") for domain in domains)
