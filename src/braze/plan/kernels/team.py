"""A team: the threads that run one slice of a loop together, and the step of a plan in which teams run a loop."""

from dataclasses import dataclass
from functools import cached_property

from braze.ir import ops
from braze.ir.expr import Expr, const, minimum, var
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div
from braze.ir.types import TensorType
from braze.plan.kernels.tree import Kernel
from braze.plan.schedules.schedule import BLOCK, THREAD, Scope
from braze.plan.steps import CallStep
from braze.runtime.target import WARP

PRIVATE_ELEMENTS = 4


def is_private(type: TensorType) -> bool:
    """Whether every thread of a team computes such a value for itself, and keeps it in registers."""
    return type.size <= PRIVATE_ELEMENTS


@dataclass(frozen=True)
class Team:
    slices: int
    threads: int
    """The threads that it has in each of its blocks."""
    block_threads: int
    """The threads in each of the kernel's blocks, which may hold several teams."""
    blocks: int = 1
    """The blocks of one team. If there are several teams, each that has several blocks is a cluster."""
    meeting: Scope = Scope.BLOCK
    """Where the blocks of a team meet, or else all those of the kernel. `BLOCK` if no blocks need to."""

    @property
    def scope(self) -> Scope:
        if self.blocks > 1:
            return self.meeting
        return Scope.THREAD if self.threads == 1 else Scope.WARP if self.threads <= WARP else Scope.BLOCK

    @property
    def per_block(self) -> int:
        return self.block_threads // self.threads

    @property
    def kernel_blocks(self) -> int:
        return self.blocks * ceil_div(self.slices, self.per_block)

    @property
    def cluster(self) -> int:
        """The blocks in each of the kernel's clusters."""
        return 1 if self.meeting is not Scope.CLUSTER else self.blocks if self.blocks > 1 else self.kernel_blocks

    # The rest say who a thread is, in terms of the kernel's block and thread.

    @cached_property
    def member(self) -> Expr:
        """Its number among its team's threads in its block."""
        return var(THREAD, self.block_threads) % self.threads

    @cached_property
    def block(self) -> Expr:
        """The number of its block in its team."""
        return var(BLOCK, self.kernel_blocks) % self.blocks

    @cached_property
    def in_block(self) -> Expr:
        """The number of its team in its block."""
        return var(THREAD, self.block_threads) // self.threads

    @cached_property
    def number(self) -> Expr:
        """The number of its team in the kernel."""
        return var(BLOCK, self.kernel_blocks) // self.blocks * self.per_block + self.in_block

    @cached_property
    def spare(self) -> Expr:
        """Positive in a team that has no slice. It repeats the last, so that barriers find it, and writes nothing."""
        return self.number - (self.slices - 1)

    @cached_property
    def slice(self) -> Expr:
        return minimum(self.number, const(self.slices - 1))


@dataclass(eq=False, kw_only=True)
class TeamStep(CallStep):
    team: Team
    kernel: Kernel
    operands: list[Value]
    """The kernel's operands and results, in the order of the tree's buffers."""
    in_place: list[tuple[Value, Value]]
    """The carries that stay in memory, and the counter of grid barriers. Others are read once and written once."""
    workspace: int

    @property
    def reads(self) -> list[Value]:
        written = {*self.writes, *(new for _, new in self.in_place)}
        return [value for value in self.operands if value not in written]

    @property
    def updates(self) -> list[tuple[Value, Value]]:
        return self.in_place

    @property
    def workspace_bytes(self) -> int:
        return self.workspace


def is_unbounded(op: ops.Op) -> bool:
    """Whether it is or holds a loop whose number of iterations is not known."""
    inner = (node.op for graph in op.graphs for node in graph.nodes)
    return (isinstance(op, ops.While) and op.trip_count is None) or any(map(is_unbounded, inner))
