import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from braze.compiler.python_settings import tuned_for_compiling
from braze.ir.expr import Var, var
from braze.ir.interning import once_a_program, one_program
from braze.ir.types import F32, I32, TensorType


def test_equal_values_are_one_object_however_they_were_made():
    type = TensorType((np.int64(37), 41), F32)
    assert type is TensorType(dtype=np.float32, shape=(37, 41)) is replace(TensorType((37, 41), I32), dtype=F32)
    assert type is pickle.loads(pickle.dumps(type)) and all(isinstance(extent, int) for extent in type.shape)
    x, y = var("x", 8), var("y", 4)
    assert (4 * x + y) // 4 is x and x + y is y + x and x is not var("x", 9)


def test_the_living_stay_unique_and_the_dead_are_forgotten():
    kept = TensorType((3, 3, 3), F32)
    for number in range(100_000):
        TensorType((number, 1, 1), F32)
    assert TensorType((3, 3, 3), F32) is kept and len(TensorType._known) < 50_000


def test_a_large_compilation_leaves_nothing_in_the_memos():
    with tuned_for_compiling():
        first = weakref.ref(var("passing", 5) * 3 // 2)
        for number in range(2000):
            Var(f"passing{number}", 2)
    gc.collect()
    assert first() is None


def test_threads_agree():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            first, *others = threads.map(lambda _: [var("raced", 7) + n for n in range(10_000)], range(4))
    finally:
        sys.setswitchinterval(interval)
    assert others == [first] * 3


def test_a_memo_for_one_program_ends_with_it():
    fresh = once_a_program(lambda _: object())
    with one_program():
        first = fresh(1)
        assert fresh(1) is first is not fresh(2)
    assert first is not fresh(1) is not fresh(1)
