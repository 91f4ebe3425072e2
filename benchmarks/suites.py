"""Finds the workloads of several suites at once. A suite is an importable module with `REGISTRY` and `Inputs`."""

import importlib

import workloads

MAIN = ["real_sci", "real_ml", "workloads", "reported_slow"]
"""The suites whose figures are published. Those that take longest to prepare come first."""

# Some suites empty the registry of `workloads` and fill it with their own, so each is copied as soon as it is imported.
_registries = {"workloads": dict(workloads.REGISTRY)}


def registry_of(suite):
    if suite not in _registries:
        _registries[suite] = dict(importlib.import_module(suite).REGISTRY)
    return _registries[suite]
