"""Runs JAX's own tests on Braze, unchanged, and runs those that fail again on XLA.

    python tests/jax_suite.py ~/jax/tests/lax_test.py ~/jax/tests/pallas/pallas_test.py --jobs 8

The tests choose their cases by the platform that Braze shows. Exits 1 if any fails on Braze alone.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

_GRACE_SECONDS = 5


def outcomes(path, platforms, deadline, names=()):
    """For each test that ends in time, "pass", "skip" or its error. A crash is the error of a test with no name."""
    if time.monotonic() >= deadline:
        return {}
    environment = {"JAX_NUM_GENERATED_CASES": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | os.environ
    with tempfile.NamedTemporaryFile() as report:
        chosen = [f"{path.name}::{name}" for name in names] or [path.name]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--noconftest", "-c", os.devnull, "--rootdir=."]
        process = subprocess.Popen(
            [*command, "-p", "no:cacheprovider", f"--junitxml={report.name}", *chosen],
            cwd=path.parent,
            env=environment | {"JAX_PLATFORMS": platforms},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        output = _output(process, deadline)
        if not os.path.getsize(report.name):
            return {"": f"exit status {process.returncode}: {output.partition('Fatal Python error')[2][:1500]}"}
        cases = [case for case in ElementTree.parse(report.name).iter("testcase") if case.get("name")]
    return {f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}": _outcome(case) for case in cases}


def _output(process, deadline):
    """After Ctrl-C, pytest still reports the tests that it has run."""
    for seconds, stop in ((deadline - time.monotonic(), signal.SIGINT), (_GRACE_SECONDS, signal.SIGKILL)):
        try:
            return process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(stop)
    return process.communicate()[0]


def _outcome(case):
    for child in case:
        if child.tag in ("failure", "error"):
            return " ".join(child.get("message", "").split())[:300] or "failed"
    return "pass" if case.find("skipped") is None else "skip"


def compare(path, reference, deadline, reference_seconds):
    ours = outcomes(path, "braze,cpu", deadline)
    failed = {name: error for name, error in ours.items() if error not in ("pass", "skip")}
    named = list(filter(None, failed))
    theirs = outcomes(path, reference, deadline + reference_seconds, named) if named and reference else {}
    shared = {name for name in named if theirs.get(name, "pass") not in ("pass", "skip")}
    counts = Counter("fail on XLA too" if name in shared else "fail" if name in failed else ours[name] for name in ours)
    lines = [f"{path.stem}: {dict(counts)}{' (cut short)' * (time.monotonic() >= deadline)}"]
    lines += [f"    {name}: {error}" for name, error in failed.items() if name not in shared]
    print("\n".join(lines), flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--reference", default="cuda,cpu", help="JAX_PLATFORMS for XLA, or nothing")
    parser.add_argument("--seconds", type=float, default=86400, help="for Braze, and a quarter more for XLA")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in the background, children would ignore it
    deadline = time.monotonic() + options.seconds
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = [pool.submit(compare, path, options.reference, deadline, options.seconds / 4) for path in options.files]
    total = sum((run.result() for run in runs), Counter())
    print(f"In all: {dict(total)}")
    return bool(total["fail"])


if __name__ == "__main__":
    sys.exit(main())
