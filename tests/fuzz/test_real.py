"""A seeded sample of the real-valued programs. `tests/fuzz/campaign.py --real` runs many more."""

import pytest

from braze.codegen.stages import accumulator
from braze.compiler import pipeline
from braze.devices import open_device
from braze.passes.memory_budget import MemoryBudget
from fuzz.real_cases import check_real_case, draw_real_case
from fuzz.real_programs import FAMILIES


@pytest.mark.parametrize("seed", [0, 1, 3])
@pytest.mark.parametrize("family", [family.__name__ for family in FAMILIES])
def test_a_random_program_keeps_the_error_rule_and_the_memory_rule(device, family, seed):
    check_real_case(draw_real_case(seed, family), device)


def test_a_scan_that_would_store_its_wider_elements_stays_a_tree():
    check_real_case(draw_real_case(53, "cumulative"), open_device("host"))


def test_a_long_recurrence_in_float16_takes_its_factors_unrounded():
    check_real_case(draw_real_case(3467, "cumulative"), open_device("host"))


def test_a_thread_does_not_chain_all_its_squares(gpu):
    check_real_case(draw_real_case(3125, "statistics"), gpu)


def test_a_variance_on_host_adds_no_rounding_to_a_result_that_is_almost_exact():
    check_real_case(draw_real_case(4595), open_device("host"))


def check_statistics():
    for seed in range(60):
        check_real_case(draw_real_case(seed, "statistics"), open_device("host"))


def test_random_programs_find_a_sum_that_drifts(monkeypatch):
    monkeypatch.setattr(accumulator, "_LONGEST_ON_HOST", 1 << 30)
    with pytest.raises(AssertionError, match="far more error than XLA"):
        check_statistics()


def test_random_programs_find_a_rewrite_that_stores_too_much(monkeypatch):
    monkeypatch.setattr(pipeline, "within_memory_rule", lambda plan_with: plan_with(MemoryBudget()))
    with pytest.raises(AssertionError, match="rewrites add"):
        check_statistics()
