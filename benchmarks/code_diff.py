#!/usr/bin/env python3
"""Show which workloads get different code from two versions of Braze. It needs no GPU.

    code_diff.py main                          main against the working tree, on every suite
    code_diff.py HEAD~1..HEAD 'workloads/*'    two commits, on one suite
    code_diff.py main cumsum --show            one workload, with the lines that differ
    code_diff.py main --ptx                    PTX in place of tile IR, which takes LLVM and ptxas

Each workload is traced once, at full size, so both versions compile the same StableHLO. Programs and
listings are kept in --cache. Exits 1 if any code differs.
"""

import argparse
import difflib
import hashlib
import importlib
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import astuple, replace
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITES = ("workloads", "more_loops", "more_programs", "real_ml", "real_sci", "reported_slow")
SECTION = "\n== "


def trace_suite(suite, folder, patterns):
    """In a child process: saves the StableHLO of each chosen workload that `folder` lacks."""
    import jax
    import measurement

    from braze.jax_compat import identity

    identity.stands_for = lambda client: "cuda"  # inputs are made on `host`, but libraries must choose as for a GPU
    jax.devices()  # which starts the plugin, as some workloads ask JAX what it supports
    module = importlib.import_module(suite)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "names").write_text("\n".join(module.REGISTRY))
    for name, workload in module.REGISTRY.items():
        if is_chosen(f"{suite}/{name}", patterns) and not (folder / f"{name}.mlir").exists():
            try:
                function, arguments = workload.build(measurement.blank(module.Inputs(False, 0)))
                text = jax.jit(function).lower(*jax.eval_shape(lambda values: values, arguments)).as_text()
            except Exception as error:  # mostly a library that is not installed
                print(f"{suite}/{name} is left out: {error!r}", file=sys.stderr)
            else:
                (folder / f"{name}.mlir").write_text(text)


class TileListing:
    """A cache of kernels that claims to have them all, so that nothing is assembled. It keeps their tile IR."""

    def find(self, text):
        from braze.runtime.executable.kernel import LoaderSpec

        return LoaderSpec("ptx", b"", "", 0, ptx=text.encode())


def kernel_text(loader):
    """Its tile IR, or its entry in a module of PTX, less the names that depend on the rest of the module."""
    text = loader.ptx.decode()
    if loader.entry:
        text = re.search(rf"\.entry {loader.entry}\(.*?^}}$", text, re.DOTALL | re.MULTILINE)[0]
        text = re.sub(r"(\$L__BB|__local_depot)\d+", r"\1", text.replace(loader.entry, "kernel"))
    return text


def thunk_lines(thunks, labels, indent=""):
    from braze.runtime.executable.thunks import KernelThunk, sequences

    for thunk in thunks:
        if isinstance(thunk, KernelThunk):
            buffers = " ".join("{}+{}:{}".format(*astuple(part)) for part in thunk.spec.buffers)
            yield f"{indent}{labels[thunk.kernel]} {astuple(thunk.spec.work)} {thunk.spec.scalars} {buffers}"
        elif sequences(thunk):
            for sequence in sequences(thunk):
                yield f"{indent}{type(thunk).__name__} {getattr(thunk, 'count', '')}"
                yield from thunk_lines(sequence, labels, indent + "  ")
        else:
            yield f"{indent}{thunk}"


def listing_of(source, options):
    """The time to compile, then the thunks, then each kernel."""
    from braze.compiler import Options, compile_module
    from braze.compiler.targets import resolve_target
    from braze.frontend import read_module
    from braze.runtime.executable.thunks import leaves

    target = replace(resolve_target(options.target), keeps_ptx=options.ptx)
    module = read_module(source)
    start = time.process_time()
    executable = compile_module(module, target, Options(), None if options.ptx else TileListing())
    seconds = time.process_time() - start
    texts = [kernel_text(loader) for loader in executable.kernels]
    labels = [hashlib.sha1(text.encode()).hexdigest()[:8] for text in texts]
    summary = f"{len(list(leaves(executable.thunks)))} steps, {executable.arena_bytes / 2**20:.0f} MiB"
    kernels = (f"{label}\n{text}" for label, text in zip(labels, texts))
    return SECTION.join([str(seconds), "\n".join([summary, *thunk_lines(executable.thunks, labels)]), *kernels])


def compile_programs(folder, options):
    """In a child process that imports one version of Braze."""
    for name in options.patterns:
        try:
            listing = listing_of(program_path(name, options).read_text(), options)
        except Exception:
            listing = f"0{SECTION}failed\n{traceback.format_exc()}"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(listing)


def is_chosen(name, patterns):
    return not patterns or any(fnmatch(name, pattern) or fnmatch(name, f"*/{pattern}") for pattern in patterns)


def program_path(name, options):
    return options.cache / "programs" / f"{name}.mlir"


def run_child(options, flags, patterns, **environment):
    flags = [*flags, "--cache", options.cache, "--target", options.target, *["--ptx"] * options.ptx]
    environment = os.environ | {"BRAZE_DEVICE": "host", "PYTHONHASHSEED": "0"} | environment
    subprocess.run([sys.executable, __file__, "-", *patterns, *flags], env=environment, check=True)


def traced_programs(options):
    """The names of the chosen workloads, each of which then has its StableHLO in the cache."""

    def chosen(suite):
        names = (options.cache / "programs" / suite / "names").read_text().split()
        return [f"{suite}/{name}" for name in names if is_chosen(f"{suite}/{name}", options.patterns)]

    for suite in SUITES:
        is_listed = (options.cache / "programs" / suite / "names").exists()
        if not (is_listed and all(program_path(name, options).exists() for name in chosen(suite))):
            run_child(options, ["--trace", suite], options.patterns, JAX_PLATFORMS="braze")
    return [name for suite in SUITES for name in chosen(suite) if program_path(name, options).exists()]


def git(*arguments, **environment):
    command = ["git", "-C", HERE.parent, *arguments]
    return subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE).stdout


def source_tree(revision):
    """Git's hash of `src`. An empty revision means the working tree."""
    if revision:
        return git("rev-parse", f"{revision}:src").decode().strip()
    with tempfile.TemporaryDirectory() as folder:
        git("add", "src", GIT_INDEX_FILE=f"{folder}/index")
        return git("write-tree", "--prefix=src", GIT_INDEX_FILE=f"{folder}/index").decode().strip()


def listings(revision, names, options):
    tree = source_tree(revision)
    folder = options.cache / f"{tree[:12]}-{options.target}-{'ptx' if options.ptx else 'tile'}"
    if missing := [name for name in names if not (folder / name).exists()]:
        with tempfile.TemporaryDirectory() as source:
            subprocess.run(["tar", "-xC", source], input=git("archive", tree), check=True)
            run_child(options, ["--compile", folder], missing, PYTHONPATH=source, JAX_PLATFORMS="cpu")
    return [(folder / name).read_text().split(SECTION) for name in names]


def report(name, old, new, show):
    """Prints how two listings differ, and says whether they do."""
    (_, old_thunks, *old_kernels), (_, new_thunks, *new_kernels) = old, new
    summaries = [thunks.partition("\n")[0] for thunks in (old_thunks, new_thunks)]
    if old_thunks == new_thunks and "failed" not in summaries:
        return False
    gone, added = Counter(old_kernels) - Counter(new_kernels), Counter(new_kernels) - Counter(old_kernels)
    print(f"{name:44} kernels -{len(gone)} +{len(added)} of {len(new_kernels)}; {' -> '.join(summaries)}")
    if show:
        before, after = (SECTION.join(parts).splitlines() for parts in ([old_thunks, *gone], [new_thunks, *added]))
        print("\n".join(difflib.unified_diff(before, after, "before", "after", lineterm="")))
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revisions", help="OLD..NEW, or OLD to compare with the working tree")
    parser.add_argument("patterns", nargs="*", help="of workloads, as NAME or SUITE/NAME")
    parser.add_argument("--show", action="store_true", help="print the lines that differ")
    parser.add_argument("--ptx", action="store_true", help="compare PTX, after any second plan for spills")
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / f"braze-code-{os.getuid()}")
    parser.add_argument("--trace", help=argparse.SUPPRESS)
    parser.add_argument("--compile", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if options.trace:
        return trace_suite(options.trace, options.cache / "programs" / options.trace, options.patterns)
    if options.compile:
        return compile_programs(options.compile, options)

    if not (names := traced_programs(options)):
        parser.error("no workload matches")
    old, new = (listings(revision, names, options) for revision in options.revisions.partition("..")[::2])
    changed = sum(report(*each, options.show) for each in zip(names, old, new))
    seconds = " -> ".join(f"{sum(float(listing[0]) for listing in side):.1f} s" for side in (old, new))
    print(f"{changed} of {len(names)} workloads differ. Processor time to compile: {seconds}")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
