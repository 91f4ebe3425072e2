"""Communication among the devices that run one program. Each of them has a *rank*, counted from zero."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from braze.ir.graph import Op
from braze.ir.types import I32, TensorType

Kind = Literal["all_gather", "all_reduce", "all_to_all", "permute", "reduce_scatter"]
Groups = tuple[tuple[int, ...], ...]
Route = tuple[int, int]
"""A peer, and the number of the piece that goes to it or comes from it."""


@dataclass(frozen=True)
class Rank(Op):
    """The rank of the device, until `frontend/sharding/ranks.py` makes it the program's last parameter."""

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return (TensorType((), I32),)


@dataclass(frozen=True)
class Collective(Op):
    """Both an operation and the descriptor of its thunk. It treats each of its operands alike.

        all_gather      [...]    -> [n, ...]    the operand of every member of the group
        all_to_all      [n, ...] -> [n, ...]    from every member, the piece that is meant for this one
        all_reduce      [...]    -> [...]       the sum over the members
        reduce_scatter  [n, ...] -> [...]       the sum of the pieces that are meant for this one
        permute         [...]    -> [...]       the operand of the source, or anything if there is none

    As an effect it keeps its place in the program, so all ranks communicate in the same order.
    """

    has_effect = True

    kind: Kind
    groups: Groups
    """The groups that communicate, of n ranks each. Those of a permutation are pairs of a source and a target, and a
    source may recur.
    """
    pieces: tuple[TensorType, ...]
    """For each operand, the type that is written [...] above."""

    @property
    def name(self) -> str:
        return self.kind

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        stacked = (len(self.groups[0]),) if self.kind in ("all_gather", "all_to_all") else ()
        return tuple(TensorType((*stacked, *piece.shape), piece.dtype) for piece in self.pieces)

    @property
    def received_bytes(self) -> int:
        """The bytes that one device receives, with the algorithm that moves least."""
        size, members = sum(piece.nbytes for piece in self.pieces), len(self.groups[0])
        return 2 * size * (members - 1) // members if self.kind == "all_reduce" else size * (members - 1)

    def group_of(self, rank: int) -> tuple[int, ...]:
        return next(group for group in self.groups if rank in group)

    def routes(self, rank: int) -> tuple[list[Route], list[Route]]:
        """What a rank sends and what it receives, for a kind that only moves data."""
        if self.kind == "permute":
            sent = [(target, 0) for source, target in self.groups if source == rank]
            return sent, [(source, 0) for source, target in self.groups if target == rank]
        members = [(peer, place) for place, peer in enumerate(self.group_of(rank))]
        return members if self.kind == "all_to_all" else [(peer, 0) for peer, _ in members], members

    def __str__(self) -> str:
        among = f"{len(self.groups)} pairs" if self.kind == "permute" else f"groups of {len(self.groups[0])}"
        return f"{self.kind} of {', '.join(map(str, self.pieces))} in {among}"
