import gc

from braze.runtime.process.garbage_collection import few_collections


def make_garbage():
    cycles = [[] for _ in range(5000)]
    for cycle in cycles:
        cycle.append(cycle)
    return cycles


def test_only_young_objects_are_collected_inside_and_the_thresholds_come_back():
    generations, thresholds = [], gc.get_threshold()
    gc.collect()
    gc.callbacks.append(lambda phase, details: generations.append(details["generation"]))
    try:
        with few_collections(), few_collections():
            make_garbage()
    finally:
        gc.callbacks.pop()
    assert set(generations) == {0} and gc.get_threshold() == thresholds


def test_what_outlives_a_young_collection_is_not_kept_for_ever():
    gc.collect()
    before = len(gc.get_objects())
    for _ in range(100):
        with few_collections():
            alive = make_garbage()
        del alive
    assert len(gc.get_objects()) - before < 50 * 5000
