"""A compilation's actions as one numbered list, with the flow of data between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from braze.compiler.pipeline import Compilation
from braze.explanation.report import Temporary
from braze.ir.graph import Value
from braze.plan.fusion.partition import storage
from braze.plan.memory.buffers import Action, Buffer, Copy, Placed
from braze.plan.steps import Step, inputs
from braze.runtime.executable.thunks import Thunk


@dataclass(eq=False)
class Row:
    number: int
    action: Copy | Placed
    parent: "Row | None"
    """The loop or branch that holds it."""
    results: frozenset[Value]
    """The results of the program or the body that it is in."""
    thunks: tuple[Thunk, ...] = ()
    """A loop or a branch has none, but the rows after it up to `last`."""
    last: int = 0
    launch: Sequence[Placed] = ()
    """All the steps that share its launch. The first has the thunk."""
    producers: dict["Row", Buffer] = field(default_factory=dict)

    @property
    def step(self) -> Step | None:
        return self.action.step if isinstance(self.action, Placed) else None

    @property
    def is_control(self) -> bool:
        return isinstance(self.action, Placed) and bool(self.action.bodies)

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def buffers(self) -> list[Buffer]:
        if isinstance(self.action, Copy):
            return [self.action.source, self.action.destination]
        return [*self.action.buffers.values(), *filter(None, [self.action.private])]


def rows_of(compilation: Compilation) -> list[Row]:
    """A row for each action, in the order of the executable's thunks."""
    rows: list[Row] = []

    def visit(actions: Sequence[Action], parent: Row | None, results: Sequence[Value]) -> None:
        stored = frozenset(map(storage, results))
        for action in actions:
            first, *others = [action] if isinstance(action, Copy) else action.members
            launch = () if isinstance(action, Copy) else action.members
            rows.append(row := Row(len(rows), first, parent, stored, launch=launch))
            if isinstance(action, Placed) and action.bodies:
                for body, plan in zip(action.bodies, getattr(action.step, "bodies", ())):
                    visit(body, row, plan.graph.results)
            else:
                row.thunks = compilation.emitter.emit([action])
            row.last = len(rows) - 1
            for other in others:
                rows.append(Row(len(rows), other, parent, stored, last=len(rows), launch=launch))

    visit(compilation.assignment.actions, None, compilation.graph.results)
    _link(rows)
    return rows


def _link(rows: Sequence[Row]) -> None:
    """Each row reads from the last writers of its buffers. Only the pieces of one value have several."""
    writers: dict[Buffer, list[Row]] = defaultdict(list)
    contents: dict[Buffer, Value | None] = {}
    for row in rows:
        action = row.action
        written: dict[Buffer, Value | None]
        if isinstance(action, Copy):
            read, written = [action.source], {action.destination: None}
        else:
            used = [*inputs(action.step), *(result for _, result in action.step.updates)]
            read = [action.buffers[value] for value in used if value in action.buffers]
            written = {action.buffers[value]: value for value in action.step.writes if value in action.buffers}
        row.producers = {writer: buffer for buffer in read for writer in writers[buffer.root]}
        for buffer, value in () if row.is_control else written.items():
            is_piece = value is not None and contents.get(buffer.root) is value and buffer not in read
            writers[buffer.root] = [*writers[buffer.root], row] if is_piece else [row]
            contents[buffer.root] = value


def temporaries_of(rows: Sequence[Row], arena: int) -> list[Temporary]:
    """What a loop or a branch takes lives until that ends."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for row in rows:
        for buffer in (each.root for each in row.buffers):
            first, last = lives.get(buffer, (row.number, row.last))
            lives[buffer] = first, max(last, row.last)
    return [
        Temporary(str(buffer.type), buffer.slice.offset, buffer.size, *life)
        for buffer, life in lives.items()
        if buffer.slice.allocation == arena and buffer.size
    ]
