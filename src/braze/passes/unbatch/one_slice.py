"""Builds the loop that one slice runs."""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.expr import Atom, Expr, Minimum, Quotient, Remainder, Var, weighted_sum
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Parameter, Value, make, set_source, trace
from braze.ir.indexing import IndexMap, start_variables
from braze.ir.types import I32, DType, Shape, TensorType
from braze.passes.rows.ops import RowOp
from braze.passes.unbatch.demand import Demand, Step
from braze.passes.unbatch.digits import WHOLE, Cut, placement, restrict, within
from braze.passes.unbatch.early_exit import on_its_own
from braze.passes.unbatch.in_place import Argument, masked_update, read
from braze.passes.unbatch.nest import CONTROL, arguments_of
from braze.passes.unbatch.types import AllReduce, Sliced

Piece = tuple[Value, Cut]


def unbatch(demand: Demand) -> Sliced:
    whole = demand.nest.graph
    cuts = [demand.own(result) for result in whole.results]
    pieces = list(zip(whole.parameters, cuts + [WHOLE] * len(whole.parameters)))
    types = [TensorType(placement(value.shape, cut).shape, value.dtype) for value, cut in pieces]

    def build_graph(*parameters: Value) -> list[Value]:
        return _Builder(demand, parameters[-1], dict(zip(pieces, parameters))).inline(whole, cuts)

    graph = trace([*types, TensorType((), I32)], build_graph)
    places = [_numbered(placement(r.shape, cut), demand) if cut else None for r, cut in zip(whole.results, cuts)]
    return Sliced(demand.count, graph, tuple(places))


def _numbered(index_map: IndexMap, demand: Demand) -> IndexMap:
    """A restricted map with the slice's number as one more start, if it depends on the slice."""
    starts = (*index_map.starts, demand.count)
    position = index_map.position.substitute(demand.coordinates(start_variables(starts)[-1].expr))
    return index_map if position == index_map.position else IndexMap(index_map.shape, position, starts)


class _Builder:
    """Builds one graph of the slice with the given `number`, from the `pieces` that are its parameters."""

    def __init__(self, demand: Demand, number: Value, pieces: dict[Piece, Value]) -> None:
        self.demand, self.number, self.pieces = demand, number, pieces

    def inline(self, graph: Graph, cuts: Sequence[Cut]) -> list[Value]:
        for node in graph.nodes:
            self._add(node)
        return [self.piece(result, cut) for result, cut in zip(graph.results, cuts)]

    def piece(self, value: Value, cut: Cut) -> Value:
        if (value, cut) not in self.pieces:
            made = self.demand.needed[value][cut]
            self.pieces[value, cut] = self._read(within(placement(value.shape, cut), made), self.pieces[value, made])
        return self.pieces[value, cut]

    def _add(self, node: Node) -> None:
        if isinstance(node.op, CONTROL):
            results = self._control(node)
            self.pieces.update(((old, self.demand.own(old)), new) for old, new in zip(node.results, results))
        elif type(node.op) is not Parameter:
            set_source(node.source)
            for cut, step in self.demand.steps[node].items():
                for old, new in zip(node.results, self._step(node, cut, step)):
                    self.pieces[old, cut] = new

    def _step(self, node: Node, cut: Cut, step: Step) -> Sequence[Value]:
        op = node.op
        operands = [self.piece(operand, cut) for operand, cut in zip(node.operands, step.operands)]
        match op:
            case ops.Elementwise(fn=Fn.SELECT) if updated := masked_update(*operands):
                return [updated]
            case ops.View() | ops.Gather():
                return [self._read(within(restrict(op.map, cut), step.operands[0]), *operands)]
            case ops.Scatter() if cut:
                return make(replace(op, map=within(restrict(op.map, step.operands[-1]), cut)), *operands)
            case RowOp() if cut:
                return make(op.for_slice([operand.shape for operand in operands]), *operands)
            case ops.Iota() if cut:
                return [self._iota(restrict(op.map, cut), op.dtype)]
            case ops.Undefined():
                return [build.undefined(replace(op.type, shape=placement(op.type.shape, cut).shape))]
            case ops.Reduce() if step.is_collective:
                inputs, identities = operands[: len(node.results)], operands[len(node.results) :]
                if inputs[0].type.size == node.results[0].type.size:
                    partial = [movement.reshape(value, node.results[0].shape) for value in inputs]
                else:
                    partial = list(make(op, *operands))
                return make(AllReduce(op.combiner), *partial, *identities)
        return make(op, *operands)

    def _read(self, restricted: IndexMap, table: Value, *starts: Value) -> Value:
        index_map = _numbered(restricted, self.demand)
        return read(index_map, table, *starts, *([] if index_map is restricted else [self.number]))

    def _iota(self, restricted: IndexMap, dtype: DType) -> Value:
        number = Var("number", self.demand.count)
        value = restricted.position.substitute(self.demand.coordinates(number.expr))
        parts = [value, *(operand for atom in value.atoms() for operand in atom.operands)]
        wide = build.index_type(max(max(part.high, -part.low) for part in parts))
        return build.convert(_arithmetic(value, restricted.shape, number, build.convert(self.number, wide)), dtype)

    def _control(self, node: Node) -> Sequence[Value]:
        op, demand = node.op, self.demand
        cuts = [demand.own(result) for result in node.results]
        carries = cuts if isinstance(op, ops.While) else []
        passed: dict[Piece, list[Piece]] = {}
        for index in arguments_of(node):
            for parameter in (graph.parameters[index] for graph in op.graphs):
                for cut in demand.made(parameter):
                    passed.setdefault((demand.nest.arguments[parameter], cut), []).append((parameter, cut))
        arguments = [Argument(self.piece(*piece)) for piece in passed]
        shared = list(dict.fromkeys([self.number, *(part for argument in arguments for part in argument.parts)]))
        operands = [self.piece(*piece) for piece in zip(node.operands, carries)] + shared

        def sliced(graph: Graph, result_cuts: Sequence[Cut]) -> Graph:
            def build_graph(*parameters: Value) -> list[Value]:
                inside = dict(zip(shared, parameters[len(carries) :]))
                pieces = dict(zip(zip(graph.parameters, carries), parameters))
                for argument, names in zip(arguments, passed.values()):
                    pieces.update(dict.fromkeys(names, argument.received([inside[part] for part in argument.parts])))
                return _Builder(demand, inside[self.number], pieces).inline(graph, result_cuts)

            return trace(operands, build_graph)

        set_source(node.source)
        if isinstance(op, ops.While):
            loop = replace(op, condition=sliced(op.condition, [WHOLE]), body=sliced(op.body, cuts))
            unused = {result.index for result in node.results if not demand.needed[result]}
            return make(on_its_own(loop, unused) or loop, *operands)
        branches = tuple(sliced(branch, cuts) for branch in op.graphs)
        return make(ops.Case(branches), self.piece(node.operands[0], WHOLE), *operands)


def _arithmetic(value: Expr, shape: Shape, variable: Var, number: Value) -> Value:
    """An expression of `axes(shape)` and of `variable`, which stands for the scalar `number`, as a tensor."""

    def computed(atom: Atom) -> Value:
        operands = [_arithmetic(operand, shape, variable, number) for operand in atom.operands]
        if isinstance(atom, Quotient | Remainder):
            return build.apply(Fn.DIV if isinstance(atom, Quotient) else Fn.REM, operands[0], atom.divisor)
        return build.apply(Fn.MIN, *operands) if isinstance(atom, Minimum) else build.full(shape, number)

    moving = [(atom, factor) for atom, factor in value.terms if variable in atom.variables]
    fixed = value - weighted_sum((atom.expr, factor) for atom, factor in moving)
    terms = [computed(atom) if factor == 1 else build.apply(Fn.MUL, computed(atom), factor) for atom, factor in moving]
    if fixed.alignment or not terms:
        terms.append(build.iota(shape, fixed, number.dtype))
    while len(terms) > 1:
        terms.append(build.apply(Fn.ADD, terms.pop(), terms.pop()))
    return terms[0]
