"""Graphs for the mock driver. They run in an order as unlike that of their construction as their edges allow."""

import itertools
import random
from dataclasses import dataclass, field

from mocks.gpu import conditions, memory

KERNEL, MEMSET, CONDITIONAL = 0, 2, 13
WHILE, SWITCH = 1, 2

objects = {}
"""Everything that has a handle."""
_handles = itertools.count(0x1000, 0x10)
_orders = random.Random(0)


def register(thing):
    handle = next(_handles)
    objects[handle] = thing
    return handle


@dataclass(frozen=True)
class Launch:
    function: int
    words: tuple
    groups: tuple = (1, 1, 1)
    items: tuple = (1, 1, 1)
    scratch_bytes: int = 0
    cluster: tuple = (1, 1, 1)
    cooperative: bool = False

    def __call__(self):
        objects[self.function](self)


@dataclass(frozen=True)
class Memset:
    address: int
    size: int

    def __call__(self):
        memory.view(self.address, self.size)[:] = 0


@dataclass(frozen=True)
class Conditional:
    handle: int
    kind: int
    bodies: list


_KINDS = {Launch: KERNEL, Memset: MEMSET, Conditional: CONDITIONAL}


@dataclass(eq=False)
class Node:
    graph: "Graph"
    work: Launch | Memset | Conditional
    edges: dict = field(default_factory=dict)
    """For the handle of each node that it waits for, whether the edge is programmatic."""

    @property
    def kind(self):
        return _KINDS[type(self.work)]

    def depend_on(self, source, programmatic=False):
        assert objects[source].graph is self.graph and source not in self.edges
        if programmatic:
            assert objects[source].kind == self.kind == KERNEL, "a programmatic edge joins two kernels"
            assert objects[self.work.function].awaits, "a kernel that starts early must wait for its producers"
        self.edges[source] = programmatic


@dataclass(eq=False)
class Graph:
    nodes: dict = field(default_factory=dict)
    conditions: set = field(default_factory=set)
    instantiated: bool = False

    def add(self, work, sources=()):
        node = Node(self, work)
        for source in sources:
            node.depend_on(source)
        handle = register(node)
        self.nodes[handle] = node
        return handle

    def family(self):
        """This graph, and all the bodies within it."""
        yield self
        for node in self.nodes.values():
            for body in node.work.bodies if node.kind == CONDITIONAL else ():
                yield from objects[body].family()

    def order(self):
        """Mostly the newest node that is ready, so that a missing edge shows."""
        waiting = {handle: len(node.edges) for handle, node in self.nodes.items()}
        followers = {handle: [] for handle in self.nodes}
        for handle, node in self.nodes.items():
            for source in node.edges:
                followers[source].append(handle)
        ready = [handle for handle, count in waiting.items() if not count]
        while ready:
            ready.sort()
            handle = ready.pop(-1 if _orders.random() < 0.8 else _orders.randrange(len(ready)))
            yield handle
            for follower in followers[handle]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    ready.append(follower)


class InstantiatedGraph:
    def __init__(self, graph):
        family = list(graph.family())
        assert not (graph.instantiated and len(family) > 1), "a graph with conditionals has one instantiation"
        for member in family:
            assert member.nodes and len(list(member.order())) == len(member.nodes), "a graph is empty or cyclic"
            used = [node.work.handle for node in member.nodes.values() if node.kind == CONDITIONAL]
            assert sorted(used) == sorted(member.conditions), "each conditional handle has one node"
        graph.instantiated = True
        self.graph, self.bodies = graph, {id: objects[id] for member in family for id in _bodies(member)}
        self.work = {handle: node.work for member in family for handle, node in member.nodes.items()}

    def update(self, node, work):
        assert node in objects and type(self.work[node]) is type(work), "the node is gone, or of another kind"
        self.work[node] = work

    def launch(self):
        """What to enqueue: later updates do not affect it."""
        work = dict(self.work)
        return lambda: self._run(self.graph, work)

    def _run(self, graph, work):
        for handle in graph.order():
            step = work[handle]
            if not isinstance(step, Conditional):
                step()
                continue
            assert conditions[step.handle] is not None, "a condition is read before it is set"
            if step.kind == WHILE:
                while conditions[step.handle]:
                    self._run(self.bodies[step.bodies[0]], work)
            elif conditions[step.handle] < len(step.bodies):
                self._run(self.bodies[step.bodies[conditions[step.handle]]], work)
            conditions[step.handle] = None


def _bodies(graph):
    return [body for node in graph.nodes.values() if node.kind == CONDITIONAL for body in node.work.bodies]
