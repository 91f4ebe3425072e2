"""Options that force the plans which the cost model avoids, and donation at random."""

from braze.compiler import Options
from braze.cost.machine import Machine
from braze.cost.tuning import Tuning
from braze.ir.graph import Module

CHOICES = {
    "fuse": [True, True, True, True, False],
    "deterministic": [False, False, True],
    "most_ordered_updates": [0, 64],
    "run_chunk": [2, 3, 32],
    "recompute_cost": [0, 8, 56],
    "repeat_cost": [0, 12, 100],
    "small_domain": [0, 64, 1 << 30],
    "max_cost": [20, 2000, 2000],
    "code_budget": [16, 200, 640],
    "map_threads": [32, 256],
    "map_elements": [1, 4, 16],
    "registers": [8, 96],
    "smallest_column_reduced_domain": [0, 0, 1 << 18],
    "busy_threads": [1, 16, 1024],
    "strip_bytes": [4, 64],
    "column_unroll": [1, 3],
    "bytes_in_flight": [0, 32],
    "launch_us": [0.0, 2.0],
    "cluster_us": [-1.0, 0.7, 100.0],
    "cluster_threads": [32, 256],
    "cluster_registers": [2, 40],
    "atomic_width": [1, 8],
    "fewest_records": [0, 0, 4096],
    "smallest_ragged_domain": [0, 1 << 20],
    "smallest_held_domain": [0, 0, 1 << 20],
    "record_threads": [32, 64],
    "largest_prologue": [0, 4096],
    "fewest_joined": [2, 4],
    "largest_joined_bytes": [0, 1 << 22, 1 << 22],
    "smallest_tiled_domain": [0],
    "smallest_blocked_domain": [0, 1 << 19],
    "reuse_unroll": [1, 4],
    "smallest_sampled_product": [0, 0, 1 << 22],
    "smallest_unrolled_map": [0, 1 << 17, 1 << 17],
    "fewest_classes": [2, 2, 128],
    "smallest_sparse_product": [0, 1 << 26],
    "smallest_one_hot": [0, 0, 1 << 22],
    "smallest_widened_bytes": [0, 1 << 22],
    "tiled_products": [None, True, False],
    "loop_scope": [None, "graph", "thread", "warp", "block", "cluster", "grid"],
    "updates_per_bin": [0, 4],
    "column_reduced_rows": [1, 2],
    "column_threads": [1, 512],
    "shortest_peeled_row": [0, 2048],
    "smallest_turned_domain": [0, 0, 512],
    "max_stages": [48, 48, 3],
    "max_buffers": [96, 96, 6],
    "short_rows": [2, 1],
    "longest_column_reduced_row": [8192, 64],
    "prologue_elements": [16, 256],
    "row_threads": [256, 32],
    "longest_fused_scan": [8, 1],
    "longest_sorted_row": [4096, 64],
    "longest_merged_row": [1 << 14, 256],
    "largest_merged_rows": [1 << 20, 0],
    "longest_looped_row": [64, 2],
    "most_consumed_cost": [96, 96, 0],
    "largest_scalar_step": [0, 4, 1000],
    "task_cost": [16, 4096, 1 << 20],
    "smallest_streamed_value": [0, 0, 1 << 19],
    "chunk_iterations": [0, 4, 32],
    "prefetched_iterations": [1, 2, 8],
    "heaviest_clustered_row": [0, 80, 1000],
    "most_copied_carries": [0, 0, 1 << 21],
    "bytes_per_us": [3e6, 3e6, 2e4],
    "least_spanned_bytes": [0, 0, 1 << 20],
}


def tuned(**settings):
    """From fields of `Tuning` and of its `Machine`."""
    machine = {name: settings.pop(name) for name in vars(Machine()) if name in settings}
    return Tuning(Machine(**machine), **settings)


def forced_options(rng, **favoured):
    choices = CHOICES | {"generate_products": [None, None, True, False]} | favoured
    drawn = {name: rng.choice(values) for name, values in choices.items()}
    return Options(generate_products=drawn.pop("generate_products"), tuning=tuned(**drawn))


def module_of(graph, rng=None):
    """With `rng`, some parameters are donated to results of their size in bytes."""
    parameters, results = (tuple(value.type for value in values) for values in (graph.parameters, graph.results))
    aliases = {}
    for result, type in enumerate(results if rng else ()):
        free = [i for i, given in enumerate(parameters) if given.nbytes == type.nbytes and i not in aliases.values()]
        if free and rng.random() < 0.7:
            aliases[result] = rng.choice(free)
    return Module("random", graph, parameters, results, tuple(aliases.items()), frozenset(aliases.values()))
