"""An explanation as data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from braze.standalone.files import FilePath, replacing

Unit = Literal["float32", "float64", "tf32", "half", "byte"]
"""The hardware that does a step's arithmetic. The last three are tensor cores, by their operands."""


class Stop(NamedTuple):
    """Why a step's work does not go on into another step, or at all."""

    reason: str
    step: int | None = None


class Read(NamedTuple):
    """An array that an earlier step wrote."""

    step: int
    type: str


class Temporary(NamedTuple):
    """A place in the arena, and the steps from its first use to its last."""

    type: str
    offset: int
    size: int
    first: int
    last: int


@dataclass
class Step:
    """Bytes and operations are for one run of it."""

    number: int
    kind: Literal["kernel", "twin", "library", "copy", "callback", "collective", "loop", "branch"]
    name: str
    depth: int
    """How many loops and branches hold it."""
    detail: str = ""
    scope: str = ""
    """The widest unit of the machine whose work items exchange values in it."""
    sources: list[str] = field(default_factory=list)
    """The lines of the user's code, each as "file:line"."""
    module: str = ""
    """The modules and `named_scope`s around its largest result, as in "Encoder/Dense_0"."""
    outputs: list[str] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    bytes: int = 0
    operations: int = 0
    unit: Unit = "float32"
    registers: int | None = None
    spilled_bytes: int = 0
    ir: str = ""
    ptx: str = ""
    runs: int | None = None
    seconds: float | None = None
    """The time of all its runs. A loop or a branch has the sum of the steps in it."""
    share: float | None = None
    """The least time that the hardware allows, divided by the measured time."""
    bound: Literal["memory", "arithmetic"] | None = None


class Estimate(NamedTuple):
    """One run of a sharded program, if its devices are joined by one kind of link."""

    link: str
    bytes_per_second: float
    computing: float
    communicating: float
    seconds: float
    """Less than the sum of those two, as far as they overlap."""


@dataclass(repr=False)
class Explanation:
    name: str
    machine: str
    steps: list[Step]
    memory: dict[str, int]
    """The bytes of the inputs, results, constants and temporaries."""
    temporaries: list[Temporary]
    ir: str
    """The whole program, as the planner got it."""
    seconds: float | None = None
    """One run with no clocks in it, from its launch until the host sees it end."""
    note: str = ""
    """How the times were measured, or why there are none."""
    devices: int = 1
    received_bytes: int = 0
    """The bytes that each device receives in a run."""
    estimates: list[Estimate] = field(default_factory=list)

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    def __repr__(self) -> str:
        from braze.explanation.table import table

        return table(self)

    def save(self, path: FilePath) -> None:
        """Write one page, which needs no other file and no network."""
        from braze.explanation.page import page

        with replacing(path) as file:
            file.write(page(self).encode())
