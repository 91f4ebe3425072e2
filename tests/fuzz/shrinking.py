"""Hypothesis as the source of a random program's decisions."""

import math
import random
from unittest import mock

from hypothesis import HealthCheck, Phase, given, settings, strategies
from hypothesis.internal.conjecture import engine
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from fuzz.cases import draw_case
from fuzz.decisions import Decisions

SETTINGS = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck), report_multiple_bugs=False)


@strategies.composite
def cases(draw, kind=None):
    def group(function):
        return draw(strategies.builds(lambda: function()))

    return draw_case(Decisions(lambda count: draw(strategies.integers(0, count - 1)), group), kind)


def _seeded(seed):
    class Seeded(PrimitiveProvider):
        """A backend whose only example is what the seed gives without Hypothesis. Shrinking starts from there."""

        lifetime = "test_case"

        def __init__(self, data):
            super().__init__(data)
            self._below = random.Random(seed).randrange

        def draw_integer(self, min_value=None, max_value=None, **_):
            return min_value + self._below(max_value - min_value + 1)

        draw_boolean = draw_float = draw_string = draw_bytes = None

    return Seeded


def shrunk(seed, check, kind=None):
    """The smallest case found for which `check` fails as the seed's does, and its exception; or None."""
    AVAILABLE_PROVIDERS["seeded"], failures = _seeded(seed), []

    @settings(SETTINGS, backend="seeded", max_examples=2, phases=[Phase.generate, Phase.shrink])
    @given(cases(kind))
    def test(case):
        try:
            check(case)
        except Exception as error:
            failures.append((case, error))
            raise

    try:
        with mock.patch.object(engine, "MAX_SHRINKING_SECONDS", math.inf):  # Or else a busy machine stops it early.
            test()
    except Exception:
        if not failures:
            raise
    return failures[-1] if failures else None
