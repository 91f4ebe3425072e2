"""The passes that rewrite a program's graph, in order. `braze dump` prints the graph after each, or runs one alone."""

from braze.compiler.plain_passes import EXPAND, ONLINE_SUMS, PRECISION, SIMPLIFY, VARIANCE, Pass, Setting, graphs_after
from braze.ir.custom import Custom
from braze.ir.graph import Graph
from braze.passes.attention.lower import lower_attention
from braze.passes.contractions.direct import tile_products
from braze.passes.contractions.magnitudes import carry_bounds
from braze.passes.contractions.odd_widths import widen_products
from braze.passes.contractions.pieces import split_into_pieces
from braze.passes.contractions.sweeps import sweep_products
from braze.passes.convolution.lower import lower_convolutions
from braze.passes.counted_loops.optimise import optimise_counted_loops
from braze.passes.counted_loops.sums import wider_types
from braze.passes.counted_loops.unroll import unroll_short_loops
from braze.passes.effects.checks import join_checks
from braze.passes.effects.collectives import lower_collectives
from braze.passes.effects.offloading import lower_moves
from braze.passes.effects.quiet_loops import split_quiet_loops
from braze.passes.expansion.fills import separate_fills
from braze.passes.linear_algebra.routines import lower_routines
from braze.passes.memory_budget import MemoryBudget
from braze.passes.products.lower import lower_products
from braze.passes.products.one_hot import index_one_hot_products
from braze.passes.products.sampled import narrow_sampled_products
from braze.passes.products.sparse_constants import multiply_sparse_constants
from braze.passes.products.triangular import cut_triangular_products
from braze.passes.rectifiers import mask_by_results
from braze.passes.rows.lower import lower_rows
from braze.passes.rows.sorted_scatter import sort_scatters
from braze.passes.scan_trees import recognise_scans
from braze.passes.stored_operands import hoist_stored_operands
from braze.passes.updates import localise_updates
from braze.passes.updates.deferred import defer_updates
from braze.plan.kernels.scopes import ranked_teams
from braze.plan.resident_products import generate_resident_products


def _run_user_emitters(graph: Graph, setting: Setting) -> Graph:
    if not Custom.ever_made:
        return graph
    from braze.compiler.user_emitters import Emissions

    return Emissions(setting.target).applied(graph)


def _optimise_counted_loops(graph: Graph, s: Setting) -> Graph:
    return optimise_counted_loops(graph, s.budget, wider_types(s.target) if s.rewrites else {}, scans=s.target.is_gpu)


def _generate_resident_products(graph: Graph, s: Setting) -> Graph:
    def finish(trial: Graph) -> Graph:
        later = PASSES[[each.run for each in PASSES].index(_generate_resident_products) + 1 :]
        return [*graphs_after(later, trial, s._replace(budget=MemoryBudget(s.budget.limit)))][-1][1]

    return generate_resident_products(graph, s.target, s.tuning, finish) if s.generate is None else graph


def _split_quiet_loops(graph: Graph, s: Setting) -> Graph:
    return split_quiet_loops(
        graph, lambda loop: s.target.is_gpu and bool(ranked_teams(loop, set(), s.target, s.tuning))
    )


PASSES = (
    Pass("user-emitters", _run_user_emitters),
    Pass("scan-trees", lambda g, s: recognise_scans(g, s.budget), rounds_differently=True),
    Pass("linear-algebra", lambda g, s: lower_routines(g, s.target)),
    Pass("convolutions", lambda g, s: lower_convolutions(g, s.target, generate=s.generate)),
    SIMPLIFY,
    Pass("sampled-products", lambda g, s: narrow_sampled_products(g, s.tuning, s.budget)),
    Pass("updates", lambda g, s: localise_updates(g, s.budget, rewrites=s.rewrites)),
    VARIANCE,
    Pass("rectifiers", lambda g, s: mask_by_results(g)),
    Pass("attention", lambda g, s: lower_attention(g, s.target, generate=s.generate)),
    Pass("counted-loops", _optimise_counted_loops),
    Pass("short-loops", lambda g, s: unroll_short_loops(g, s.target, s.tuning, s.budget)),
    Pass("deferred-updates", lambda g, s: defer_updates(g, s.budget)),
    Pass("one-hot-products", lambda g, s: index_one_hot_products(g, s.target, s.tuning, s.budget)),
    Pass("sparse-constants", lambda g, s: multiply_sparse_constants(g, s.target, s.tuning, s.budget)),
    Pass("checks", lambda g, s: join_checks(g)),
    Pass("collectives", lambda g, s: lower_collectives(g, s.target)),
    Pass("product-pieces", lambda g, s: split_into_pieces(g, s.target, s.tuning) if s.generate is None else g),
    Pass("resident-products", _generate_resident_products),
    Pass(
        "sweeps", lambda g, s: sweep_products(g, s.target, s.tuning, rewrites=s.rewrites) if s.generate is None else g
    ),
    Pass("carried-bounds", lambda g, s: carry_bounds(g)),
    Pass("odd-widths", lambda g, s: widen_products(g, s.target, s.tuning, s.budget) if s.generate is None else g),
    Pass("tiled-products", lambda g, s: tile_products(g, s.target, s.tuning) if s.generate is None else g),
    Pass("triangular-products", lambda g, s: cut_triangular_products(g, s.budget)),
    Pass("products", lambda g, s: lower_products(g, s.target, epilogues=s.rewrites, generate=s.generate)),
    Pass("sorted-scatters", lambda g, s: sort_scatters(g, s.target, s.tuning)),
    Pass("rows", lambda g, s: lower_rows(g, s.target, s.tuning)),
    EXPAND,
    ONLINE_SUMS,
    PRECISION,
    Pass("stored-operands", lambda g, s: hoist_stored_operands(g, s.budget)),
    Pass("quiet-loops", _split_quiet_loops),
    Pass("offloading", lambda g, s: lower_moves(g)),
    Pass("fills", lambda g, s: separate_fills(g)),
)
