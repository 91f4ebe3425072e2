"""Runs JAX's own tests on Braze, unchanged, and runs those that fail again on XLA.

    python tests/jax_suite.py ~/jax/tests/lax_test.py ~/jax/tests/pallas/pallas_test.py --jobs 8

The tests choose their cases by the platform that Braze shows. Exits 1 if any fails on Braze alone.
Files start in the order given, so put the longest first. A process that finds none left helps with another's.
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

WAITING, NEXT, RUNNING, PASS, SKIP = "waiting", "next", "running", "pass", "skip"
_UNFINISHED = (WAITING, NEXT, RUNNING)
_WORTH_A_PROCESS = 30
"""With fewer tests waiting, a file ends before another process has imported it."""


class Journal:
    """A file to which processes add lines of [test, outcome, detail]. A test's last line counts."""

    def __init__(self, path):
        self.path, self._position, self._entries = path, 0, {}

    @contextmanager
    def locked(self):
        """Gives the outcome and the detail of each test so far, and a function that adds a line."""
        with open(self.path, "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(self._position)
            self._entries.update((name, rest) for name, *rest in map(json.loads, file.read().splitlines()))
            self._position = file.tell()
            yield self._entries, lambda name, outcome, detail="": print(json.dumps([name, outcome, detail]), file=file)

    def add(self, *entry):
        with self.locked() as (_, add):
            add(*entry)

    def outcomes(self):
        with self.locked() as (entries, _):
            return {name: outcome for name, (outcome, _) in entries.items()}

    def failures(self):
        return {name: error for name, error in self.outcomes().items() if error not in (*_UNFINISHED, PASS, SKIP)}

    def count_waiting(self):
        return list(self.outcomes().values()).count(WAITING)


class Worker:
    """A pytest plugin that runs the tests that wait in a journal. An empty journal stands for all of them."""

    def __init__(self, journal):
        self._journal, self._reports = journal, []

    def pytest_runtestloop(self, session):
        items = {item.nodeid.partition("::")[2]: item for item in session.items}
        with self._journal.locked() as (entries, add):
            for name in () if entries else items:
                add(name, WAITING)
        names = filter(self._take, items)
        following = next(names, None)
        while name := following:
            following, self._reports = next(names, None), []  # pytest tears down what the next test does not need
            self._journal.add(name, RUNNING, os.getpid())
            session.config.hook.pytest_runtest_protocol(item=items[name], nextitem=items.get(following))
            self._journal.add(name, *self._result())
        return True

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def _take(self, name):
        with self._journal.locked() as (entries, add):
            if is_free := name in entries and entries[name][0] == WAITING:
                add(name, NEXT, os.getpid())
        return is_free

    def _result(self):
        if report := next((report for report in self._reports if report.failed), None):
            crash = getattr(report.longrepr, "reprcrash", None)
            message = " ".join((crash.message if crash else report.longreprtext).split())
            return message[:300] or "failed", report.longreprtext[-5000:]
        whole = [report for report in self._reports if not hasattr(report, "context")]  # without those of subtests
        return SKIP if any(report.skipped for report in whole) else PASS, round(sum(r.duration for r in whole), 2)


def work(journal, name):
    options = ["-q", "--tb=short", "--noconftest", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider"]
    return pytest.main([*options, name], plugins=[Worker(Journal(journal))])


def run(path, platforms, journal, deadline):
    """Run a file's waiting tests in a process. If one crashes it, that is its outcome, and another process goes on."""
    environment = {"JAX_NUM_GENERATED_CASES": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | os.environ
    environment |= {"JAX_PLATFORMS": platforms, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-P", Path(__file__).resolve(), "--work", journal.path, path.name]
    if time.monotonic() >= deadline:
        return
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=path.parent, env=environment, stdout=log, stderr=log)
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            return
        log.seek(0)
        output = log.read()
    crash = f"exit status {status}", output.partition("Fatal Python error")[2][:5000] or output[-5000:]
    with journal.locked() as (entries, add):
        own = {name: outcome for name, (outcome, detail) in entries.items() if detail == process.pid}
        for name, outcome in own.items():
            add(name, *(crash if outcome == RUNNING else [WAITING]))
        if not own and (not entries or status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)):
            add("(outside any test)", *crash)
    if RUNNING in own.values():
        run(path, platforms, journal, deadline)


class File:
    """A file of tests, with a journal for each backend."""

    def __init__(self, path, folder):
        self.path = path
        self.ours, self.theirs = (Journal(folder / f"{path.stem}.{backend}.jsonl") for backend in ("braze", "xla"))

    def run(self, deadline):
        run(self.path, "braze,cpu", self.ours, deadline)

    def run_failures(self, platforms, deadline):
        with self.theirs.locked() as (entries, add):
            new = [name for name in self.ours.failures() if name not in entries]
            for name in new:
                add(name, WAITING)
        if new and platforms:
            run(self.path, platforms, self.theirs, deadline)

    def report(self):
        failed, shared, theirs = self.ours.failures(), self.theirs.failures(), self.theirs.outcomes()
        counts = Counter("not run" if outcome in _UNFINISHED else outcome for outcome in self.ours.outcomes().values())
        counts = Counter({kind: counts[kind] for kind in (PASS, SKIP, "not run")})
        kinds = dict.fromkeys(shared, "fail on XLA too")
        kinds |= {name: "fail where XLA skips" for name in theirs if theirs[name] == SKIP}
        counts += Counter(kinds.get(name, "fail") for name in failed)
        print(f"{self.path.stem}: {dict(counts) or 'not run'}")
        for name in sorted(failed.keys() - shared):
            print(f"    {name} (XLA: {'not run' if theirs[name] in _UNFINISHED else theirs[name]}): {failed[name]}")
        return counts


def run_all(files, options):
    deadline, unstarted = time.monotonic() + options.seconds, iter(files)

    def next_file():
        if file := next(unstarted, None):
            return file
        file = max(files, key=lambda file: file.ours.count_waiting())
        return file if file.ours.count_waiting() >= _WORTH_A_PROCESS else None

    def job(_):
        while time.monotonic() < deadline and (file := next_file()):
            file.run(deadline)
            file.run_failures(options.reference, deadline + options.seconds / 6)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(job, range(options.jobs)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--reference", default="cuda,cpu", help="JAX_PLATFORMS for XLA, or nothing")
    parser.add_argument("--seconds", type=float, default=86400, help="for Braze, and a sixth more for XLA")
    parser.add_argument("--journals", type=Path, help="a folder that keeps each outcome and traceback, to go on from")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.journals or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        files = [File(path, folder) for path in options.files]
        run_all(files, options)
        total = sum((file.report() for file in files), Counter())
    print(f"In all: {dict(total)}")
    return bool(total["fail"])


if __name__ == "__main__":
    sys.exit(work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main())
