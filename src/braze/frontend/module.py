"""A whole module: its entry function, the types at its boundary and its donated arguments."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from braze.errors import InvalidProgramError, UnsupportedError
from braze.frontend.importer import Importer, entry_block
from braze.frontend.items import assemble, leaves
from braze.frontend.limits import check_extent
from braze.frontend.memory_layouts import MemoryLayout
from braze.frontend.placement import on_host
from braze.frontend.refusal import Refusal, Remedy
from braze.frontend.rules import rule_for
from braze.ir.graph import Module, Value, make, trace
from braze.ir.placement import OnHost
from braze.ir.types import TensorType, interleaved_type
from braze.jax_compat import mlir

_COUNTS = ("mhlo.num_replicas", "mhlo.num_partitions")


def read_module(source: bytes | str) -> Module:
    """Read StableHLO as portable bytecode, MLIR bytecode or text. Any number of threads may call this."""
    with mlir.parsed(source) as module:
        return read_parsed(module)


def read_parsed(module: mlir.Operation, *, may_change: bool = True, row_major: bool = False) -> Module:
    """Some programs need a pass of StableHLO's first, which changes `module` or else a copy.

    `row_major` overrules the layouts that the program asks for its arguments and results.
    """
    tried: set[Remedy | None] = {None}
    while True:
        try:
            return _read(module, row_major)
        except Refusal as refusal:
            what, line, remedy = refusal.what, refusal.source, refusal.remedy
        except RecursionError:  # as with tuples, or when the caller has left little of Python's stack
            raise UnsupportedError("calls, regions or types that are nested this deeply") from None
        module = module if may_change or not remedy else module.clone().operation
        if remedy is None or remedy in tried or not mlir.run_passes(module, remedy.value):
            raise UnsupportedError(what, line)
        tried.add(remedy)


def _read(module: mlir.Operation, row_major: bool) -> Module:
    attributes = module.attributes
    importer = Importer(module, rule_for)
    main = _entry_function(importer.functions)
    check_extent(main, importer.functions)
    block = entry_block(main.regions[0])
    counts = [attributes[name].value if name in attributes else 1 for name in _COUNTS]
    part = None
    if max(counts) > 1:
        from braze.frontend.sharding.module import Part

        part = Part(module, main.attributes["sym_name"].value, *counts)
    argument_types = part.argument_types if part else importer.types_of(block.arguments)
    parameters = tuple(leaves(argument_types))
    results: list[TensorType] = []

    has_tuples = any(isinstance(type, tuple) for type in argument_types)
    annotations, of_results = (
        main.attributes[name] if name in main.attributes and not has_tuples else ()
        for name in ("arg_attrs", "res_attrs")
    )
    host_parameters, host_results = on_host(annotations), on_host(of_results)
    taken, made = _layouts(parameters, () if row_major else annotations), list[MemoryLayout]()

    def body(*given: Value) -> list[Value]:
        values = [make(OnHost(), each)[0] if index in host_parameters else each for index, each in enumerate(given)]
        tensors = map(MemoryLayout.load, taken, values)
        arguments = assemble(argument_types, lambda _: next(tensors))
        returned = leaves(part.run(arguments) if part else importer.run(block, arguments, {}))
        results.extend(tensor.type for tensor in returned)
        made.extend(_layouts(results, () if row_major else of_results))
        return list(map(MemoryLayout.store, made, returned))

    graph = trace([interleaved_type(layout.stored) for layout in taken], body)
    name = attributes["sym_name"].value if "sym_name" in attributes else "main"
    donations = _donations(annotations, of_results, parameters, results, bool(part))
    read = Module(name, graph, parameters, tuple(results), *donations)
    read = part.finished(read) if part else read
    placed = chain(enumerate(taken), enumerate(made, len(read.parameters)))
    return replace(
        read,
        host_arrays=host_parameters | {len(read.parameters) + index for index in host_results},
        layouts=tuple((position, layout.order) for position, layout in placed if not layout.is_row_major),
    )


def input_names(module: mlir.Operation) -> list[str]:
    """The name that the program gives each of its parameters, or "". It must be readable."""
    importer = Importer(module, rule_for)
    arguments = entry_block(_entry_function(importer.functions).regions[0]).arguments
    return [
        argument.location.name_str if isinstance(argument.location, mlir.ir.NameLoc) else ""
        for argument, type in zip(arguments, importer.types_of(arguments))
        for _ in leaves([type])
    ]


def _entry_function(functions: dict[str, mlir.Operation]) -> mlir.Operation:
    if "main" in functions:
        return functions["main"]
    if len(functions) != 1:
        raise InvalidProgramError("the program has no function called main")
    return next(iter(functions.values()))


def _layouts(types: Sequence[TensorType], annotations: Sequence[Any]) -> list[MemoryLayout]:
    return list(map(MemoryLayout.annotated, types, chain(annotations, repeat(()))))


def _donations(
    annotations: Sequence[Any],
    of_results: Sequence[Any],
    parameters: Sequence[TensorType],
    results: Sequence[TensorType],
    is_sharded: bool,
) -> tuple[tuple[tuple[int, int], ...], frozenset[int]]:
    """The aliases and the donated parameters. A donor that names no result takes a free one of its size and memory.

    So does one whose result is sharded into another size.
    """
    host_parameters, host_results = on_host(annotations), on_host(of_results)
    aliases: dict[int, int] = {}
    donors = []
    for index, annotation in enumerate(annotations):
        if "tf.aliasing_output" in annotation:
            result = annotation["tf.aliasing_output"].value
            is_free = result not in aliases and 0 <= result < len(results)
            if is_free and results[result].nbytes == parameters[index].nbytes:
                aliases[result] = index
            elif is_free and is_sharded:
                donors.append(index)
            else:
                raise InvalidProgramError(f"argument {index} cannot give its memory to result {result}")
        elif "jax.buffer_donor" in annotation and annotation["jax.buffer_donor"].value:
            donors.append(index)
    donated = frozenset([*aliases.values(), *donors])
    free: dict[tuple[int, bool], list[int]] = {}
    for result in reversed(range(len(results))):
        if result not in aliases:
            free.setdefault((results[result].nbytes, result in host_results), []).append(result)
    for donor in donors:
        if candidates := free.get((parameters[donor].nbytes, donor in host_parameters)):
            aliases[candidates.pop()] = donor
    return tuple(sorted(aliases.items())), donated
