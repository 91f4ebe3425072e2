"""The limits and thresholds of the planner. Any values give a correct program; tests draw them at random."""

from dataclasses import dataclass, field
from typing import Literal

from braze.cost.machine import Machine


@dataclass(frozen=True)
class Tuning:
    """Costs count instructions for one element; sizes count elements unless they say bytes."""

    machine: Machine = field(default_factory=Machine)
    fuse: bool = True
    """False gives each operation a kernel of its own: the plan that always works."""
    deterministic: bool = False
    """Apply colliding scatter updates in a fixed order, rather than with atomics."""
    most_ordered_updates: int = 64
    """If more than these may then collide, a GPU sorts them by their places."""
    run_chunk: int = 32
    """How many of the sorted updates one thread combines."""

    recompute_cost: int = 56
    """A value this cheap is computed again by each stage that uses it, if that reads no more memory."""
    repeat_cost: int = 12
    """A value this cheap is computed again for each element that it is broadcast to."""
    small_domain: int = 1 << 15
    """Up to this size a kernel's time is its latency, so repeated work is free."""
    smallest_streamed_value: int = 1 << 19
    """From this size, storing a value costs its traffic, so it is inlined wherever that repeats little work."""
    least_spanned_bytes: int = 1 << 20
    """Two regions whose merging saves this much take in the steps that must run between them."""
    max_cost: int = 2000
    max_stages: int = 48
    max_buffers: int = 96

    code_budget: int = 640
    """Unrolling stops when a thread's code reaches this cost."""
    map_threads: int = 256
    map_elements: int = 8
    """The most elements that one thread of a map computes."""
    reuse_unroll: int = 4
    """The rows that share what a thread loads for their columns."""
    registers: int = 96
    """How many values a thread may hold between the phases of a reduction."""
    longest_column_reduced_row: int = 8192
    """Rows up to this length can be summed down their columns in the kernel that reduces along them."""
    smallest_column_reduced_domain: int = 1 << 18
    shortest_peeled_row: int = 2048
    """From this length, a row that starts anywhere is still read in aligned vectors."""
    short_rows: int = 2
    """How many a thread holds at once."""
    column_reduced_rows: int = 2
    """The rows that a thread of such a kernel holds at once, to keep loads in flight."""
    column_threads: int = 512
    """The threads of such a kernel that fit on one multiprocessor."""
    resident_threads: int = 512
    """The fewest that a kernel leaves registers for on a multiprocessor."""
    busy_threads: int = 1024
    """The threads that keep one multiprocessor busy."""
    strip_bytes: int = 64
    """The narrowest strip of columns that a block reads."""
    column_unroll: int = 4
    bytes_in_flight: int = 32
    """What a thread that only streams memory should load at once."""
    cluster_threads: int = 256
    """The fewest for each of its blocks."""
    cluster_registers: int = 40
    """How many elements of a row a thread of a cluster holds between its passes."""
    heaviest_clustered_row: int = 80
    """With more work for each word read, a thread would hold so few that exchanges took most of the time."""
    cluster_fill: int = 2
    """How many blocks of clusters each multiprocessor should get, if they are only there to fill the device."""
    smallest_blocked_domain: int = 1 << 19
    """Smaller products gain nothing from reuse in registers."""
    atomic_width: int = 8
    """The most neighbouring elements that one atomic instruction updates."""
    updates_per_bin: int = 4
    """A block keeps a scatter's result in shared memory if it has this many updates for each element."""
    smallest_held_domain: int = 1 << 20
    """From this size, a thread of a map may take all of a short axis."""
    smallest_tiled_domain: int = 1 << 14
    """Smaller transposes skip shared memory."""
    largest_prologue: int = 4096
    """Each block of a kernel may compute this much of a reduction that it uses."""
    prologue_elements: int = 16
    """The most elements of such a reduction that one thread may compute."""
    fewest_joined: int = 4
    """So many independent launches become one, if they are small or have the same kernel. In a loop, two do."""
    largest_joined_bytes: int = 1 << 22
    """A step that moves no more, and has no more work than those bytes take, counts as small."""
    fewest_records: int = 4096
    """From this length, a batch of small items gives each of its records to one thread."""
    smallest_ragged_domain: int = 1 << 20
    """From this size, reductions along short rows of odd lengths go by records too."""
    record_threads: int = 128
    record_registers: int = 200
    record_cost: int = 4000
    """These two bound what one thread holds at once, and the length of its code."""
    row_threads: int = 256
    """The threads of a block that scans or merges."""
    longest_fused_scan: int = 8
    longest_sorted_row: int = 4096
    largest_sorted_rows: int = 1 << 20
    """Past either limit, the few elements that are wanted of a sorted row are selected instead."""
    longest_merged_row: int = 1 << 14
    largest_merged_rows: int = 1 << 20
    """Past both limits, a sort by one integer key goes by digits."""
    longest_looped_row: int = 64
    """In a loop, a scan or sort up to this length is decomposed, so that a thread or a warp can run it."""
    most_consumed_cost: int = 96
    """A scan or a sort applies maps up to this cost to its results before it stores them."""
    smallest_sampled_product: int = 1 << 22
    """From so many multiplications, a product of which only a part is read computes only that part."""
    smallest_unrolled_map: int = 1 << 17
    """From this size, a short loop of elementwise work is unrolled, so that it fuses with its neighbours."""
    fewest_classes: int = 128
    smallest_one_hot: int = 1 << 22
    """A one-hot matrix of this size, with so many classes and so many rows, is indexed with rather than multiplied."""
    smallest_sparse_product: int = 1 << 26
    """From so many multiplications, the zeros of a constant matrix are skipped if that pays. With 0 they always are."""
    tiled_products: bool | None = None
    """Whether products and sweeps run on tensor cores wherever they can, or nowhere. None: where that pays."""
    smallest_widened_bytes: int = 1 << 22
    """From this size, a product whose rows would not be aligned is made wider."""
    finisher_cost: int = 160
    """The most work for each element that follows a product in its kernel."""
    loop_scope: Literal["graph", "thread", "warp", "block", "cluster", "grid"] | None = None
    """Run loops at this scope wherever that is possible, rather than at the one that seems best."""
    team_threads: int | None = None
    most_copied_carries: int = 1 << 21
    """A loop with no known count is unrolled by two if each iteration would copy more bytes of carries than this."""
    prefetched_iterations: int = 8
    """A thread that runs a light loop alone loads the inputs of so many iterations together."""
    chunk_iterations: int = 32
    """A larger team loads those of up to so many into shared memory."""
    hot_bytes: int = 1 << 20
    """If a team's temporaries do not all fit in shared memory, up to this much of those that it uses most lie there."""
    task_cost: int = 1 << 17
    """The work that is worth a task of its own on `host`."""
    largest_scalar_step: int = 4
    """On `host`, a counted loop whose operations have no more elements than this is one kernel."""
    smallest_turned_domain: int = 512
    """From this size, `host` may lay its vectors across short rows, which takes more code."""
