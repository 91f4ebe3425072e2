"""Chooses a product's algorithm by timing the library's candidates, and remembers the choice on disk."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.libraries.cublaslt.bench import Bench, Sample, Timer, agree
from braze.devices.cuda.libraries.cublaslt.library import NotSupportedError, library_version
from braze.devices.cuda.libraries.cublaslt.operation import Algorithm, Operation
from braze.devices.cuda.libraries.cublaslt.problem import Problem
from braze.errors import DeviceError
from braze.runtime.cache.store import Store, digest
from braze.runtime.device import Device
from braze.runtime.executable.file_format import DamagedError, deserialise, serialise

CANDIDATES = 32
_FINALISTS, _FINAL_ROUNDS = 4, 5
_NOISE = 0.02
"""The library's own choice stands unless another is faster by more than this share."""

_lock = threading.Lock()  # two searches at once would time each other


@dataclass(frozen=True)
class Trial:
    algorithm: Algorithm
    seconds: float | None
    """The time of one run. None if it was refused, or its results were not those of the others."""


@dataclass(frozen=True)
class Tuning:
    algorithm: Algorithm
    trials: tuple[Trial, ...]
    """The algorithms tried, in the order of the library's estimates. Empty if the choice came from the cache."""


def autotune(
    device: Device,
    context: Context,
    operation: Operation,
    workspace_limit: int,
    count: int = CANDIDATES,
    cache: bool = True,
) -> Tuning:
    store, machine = Store.from_environment(), (device.description, device.target, library_version())
    key = digest(repr((machine, operation.problem, operation.alignments, workspace_limit, count)))
    with _lock:
        if cache and (known := _recall(store.read(key, "algorithm"), operation)):
            return Tuning(known, ())
        algorithms = operation.algorithms(count, workspace_limit)
        seconds = _race(Bench(device, context, operation, max(each.workspace_bytes for each in algorithms)), algorithms)
        context.collect()
        first, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
        best = fastest if seconds[fastest] < (1 - _NOISE) * seconds[first] else first
        if cache:
            store.write(key, "algorithm", serialise((best.data, best.workspace_bytes, best.numerics)))
        return Tuning(best, tuple(Trial(algorithm, seconds.get(algorithm)) for algorithm in algorithms))


def _race(bench: Bench, algorithms: list[Algorithm]) -> dict[Algorithm, float]:
    """The times of those that are right, in their order."""
    samples: dict[Algorithm, Sample] = {}
    for algorithm in algorithms:
        with suppress(NotSupportedError):  # the library lists some that it then refuses
            samples[algorithm] = bench.sample(algorithm)
    timers = {algorithm: Timer(bench, algorithm) for algorithm in _majority(bench.operation.problem, samples)}
    seconds = {algorithm: timer() for algorithm, timer in timers.items()}
    # The clock drifts as the GPU warms, so the best and the library's own choice are timed again, in turns.
    finalists = dict.fromkeys([next(iter(seconds)), *sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]])
    rounds = [[timers[algorithm]() for algorithm in finalists] for _ in range(_FINAL_ROUNDS)]
    final = dict(zip(finalists, map(median, zip(*rounds))))
    drift = median(time / seconds[algorithm] for algorithm, time in final.items())
    return {algorithm: time * drift for algorithm, time in seconds.items()} | final


def _majority(problem: Problem, samples: dict[Algorithm, Sample]) -> list[Algorithm]:
    """The algorithms that agree with the first sample that at least half agree with."""
    for reference in samples.values():
        agreeing = [algorithm for algorithm, sample in samples.items() if agree(problem, sample, reference)]
        if 2 * len(agreeing) >= len(samples):
            return agreeing
    raise DeviceError(f"cuBLASLt's algorithms fail, or disagree with each other, on {problem}")


def _recall(entry: bytes | None, operation: Operation) -> Algorithm | None:
    """An earlier choice, if the library still accepts it and still computes in the same way with it."""
    with suppress(DamagedError):
        data, workspace_bytes, numerics = deserialise(entry or b"", tuple)
        algorithm = Algorithm(data, workspace_bytes)
        if operation.accepts(algorithm) and algorithm.numerics == numerics:
            return algorithm
    return None
