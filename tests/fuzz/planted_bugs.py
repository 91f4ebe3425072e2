"""Shows that random programs find wrong answers: plants each of five bugs in the compiler, and waits for a mismatch.

python tests/fuzz/planted_bugs.py
"""

import os
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))  # the helpers in tests, as under pytest

import conftest  # noqa: F401  (its environment)

from braze.codegen.stages import accumulator, layout
from braze.codegen.tile import barriers
from braze.devices import open_device
from braze.ir.functions import Fn
from braze.passes.patterns import number
from braze.passes.simplification.simplify import RULES
from braze.plan.fusion import region
from braze.plan.memory import arena
from braze.plan.schedules.schedule import Scope
from fuzz.cases import check_case, draw_case

MOST_SEEDS = 2000
_add = accumulator.Accumulator.add


def _zero_annihilates(node, ranges):
    return next((operand for operand in node.operands if number(operand) == 0), None)


BUGS = {
    "a reduction counts the repeats at a ragged end": mock.patch.object(
        accumulator.Accumulator,
        "add",
        lambda self, elemental, masks: _add(self, elemental, layout.Layout(masks.coordinates)),
    ),
    "no barrier separates writes and reads of scratch": mock.patch.object(
        barriers, "_scope_between", lambda *_: Scope.THREAD
    ),
    "a temporary's memory is reused too early": mock.patch.object(
        arena, "_free_after", lambda buffer, _: buffer.last - 2
    ),
    "a result overwrites an operand that other items still read": mock.patch.object(
        region.Region, "may_overwrite", lambda self, written, read: not self.producers[written].is_partial_writer
    ),
    "x * 0 is 0, even for NaN": mock.patch.dict(RULES, {Fn.MUL: [_zero_annihilates, *RULES[Fn.MUL]]}),
}


def first_mismatch(bug, device):
    """The first seed whose program gives a wrong result with the bug, and the right one without."""
    for seed in range(MOST_SEEDS):
        case = draw_case(seed, "graph")
        try:
            with bug:
                check_case(case, device)
        except AssertionError as error:
            if "of the compiled program" in str(error):
                check_case(case, device)
                return seed
        except Exception:  # the simulator's own checks may notice first, which is not what this is to show
            continue
    return None


if __name__ == "__main__":
    os.environ["BRAZE_VERIFY"] = "0"  # or else the compiler refuses a faulty plan before it can give a wrong result
    seeds = {name: first_mismatch(bug, open_device("sim")) for name, bug in BUGS.items()}
    for name, seed in seeds.items():
        print(f"{name}: {'MISSED' if seed is None else f'found by seed {seed}'}")
    sys.exit(None in seeds.values())
