"""Checks many random programs, and says what they reached.

python tests/fuzz/campaign.py host 0 50000 --jobs 16
python tests/fuzz/campaign.py host 0 10000 --real --seconds 600    the error rule and the memory rule, on real numbers
python tests/fuzz/campaign.py sim 1234 --shrink    the smallest program that Hypothesis can make fail as that seed does
"""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # the helpers in tests, as under pytest

import conftest  # noqa: F401  (its environment)

_HANG_SECONDS = 120
_QUICK_XLA = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
"""XLA's older emitters compile the references three times as fast."""


def _work(given, seeds, connection, cache):
    """In a process of its own, which a crash or a hang may end."""
    os.environ["BRAZE_CACHE_DIR"] = cache
    if given.real:
        os.environ["XLA_FLAGS"] = f"{_QUICK_XLA} {os.environ.get('XLA_FLAGS', '')}"
    if given.jobs > 2:  # Or else each worker would start several threads for every core.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[(seeds[0] + offset) % len(cores)] for offset in (0, 1)})
    from braze.devices import open_device
    from braze.errors import DeviceError

    if given.real:
        from fuzz.real_cases import check_real_case as check_case
        from fuzz.real_cases import draw_real_case as draw_case
    else:
        from fuzz.cases import check_case, draw_case

    faulthandler.enable()
    name, device = given.device, open_device(given.device)
    if given.unoptimised:
        from braze.codegen.machines.host import HostMachine

        HostMachine.optimisation_level = 0
    gc.freeze()
    gc.set_threshold(200_000)
    for seed in seeds:
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        try:
            connection.send((check_case(draw_case(seed, given.kind), device), None, True))
        except Exception as error:
            frames = [
                frame
                for frame in traceback.extract_tb(error.__traceback__)
                if "site-packages/numpy" not in frame.filename
            ]
            where = " < ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames[:-4:-1])
            is_usable = not (name == "cuda" and isinstance(error, DeviceError))  # a fault spoils the context
            connection.send(
                (set(), (f"{type(error).__name__} at {where}", " ".join(str(error).split())[:700]), is_usable)
            )
            if not is_usable:
                return


def _outcomes(given, seeds, deadline):
    """Each seed with what it reached and how it failed. A worker that dies is replaced."""
    context, cache, found = multiprocessing.get_context("spawn"), os.environ["BRAZE_CACHE_DIR"], []
    while len(found) < len(seeds) and time.monotonic() < deadline:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(given, seeds[len(found) :], theirs, cache))
        worker.start()
        theirs.close()
        is_usable = True
        while is_usable and len(found) < len(seeds) and ours.poll(max(min(deadline - time.monotonic(), 1e6), 0)):
            try:
                reached, failure, is_usable = ours.recv()
            except EOFError:
                worker.join()
                reached, failure, is_usable = set(), ("A crash or a hang", f"exit status {worker.exitcode}"), False
            found.append((seeds[len(found)], reached, failure))
            if failure:
                print(f"seed {found[-1][0]}: {failure[0]}: {failure[1]}\n", end="", flush=True)
            elif given.verbose:
                print(f"seed {found[-1][0]} passed: {', '.join(sorted(reached))}\n", end="", flush=True)
            if time.monotonic() > deadline:
                break
        worker.kill()
        worker.join()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["host", "sim", "cuda"])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--real", action="store_true", help="use real-valued data, and check rounding and memory")
    parser.add_argument("--kind", help="'graph', 'stock JAX' or 'batched loop'; with --real, a family's name")
    parser.add_argument("--unoptimised", action="store_true", help="on host, skip LLVM's optimiser, for speed")
    parser.add_argument("--verbose", action="store_true", help="also print each seed that passes, as it does")
    parser.add_argument("--shrink", action="store_true")
    given = parser.parse_args()
    if given.shrink and given.real:
        parser.error("a real-valued program is short already, and cannot be shrunk")
    if given.shrink:
        from braze.devices import open_device
        from fuzz.cases import check_case
        from fuzz.shrinking import shrunk

        found = shrunk(given.first, lambda case: check_case(case, open_device(given.device)), given.kind)
        print(*found or ["That seed passes."], sep="\n")
        return bool(found)

    seeds, start = range(given.first, given.end or given.first + 1), time.monotonic()
    with ThreadPoolExecutor(given.jobs) as pool:
        shares = [seeds[job :: given.jobs] for job in range(given.jobs)]
        work = pool.map(lambda share: _outcomes(given, share, start + given.seconds), shares)
        outcomes = list(chain.from_iterable(work))
    reached, failures = Counter(chain.from_iterable(names for _, names, _ in outcomes)), defaultdict(list)
    for seed, _, failure in outcomes:
        if failure:
            failures[failure[0]].append(seed)
    print("Reached:", ", ".join(f"{name} {count}" for name, count in sorted(reached.items())))
    for place, failed in failures.items():
        print(f"{place}: seeds {sorted(failed)[:20]}")
    if unreached := set(seeds) - {seed for seed, _, _ in outcomes}:
        print(f"Time ran out. Every seed before {min(unreached)} was checked.")
    count = sum(map(len, failures.values()))
    print(f"{len(outcomes)} programs on {given.device} in {time.monotonic() - start:.0f} s, of which {count} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
