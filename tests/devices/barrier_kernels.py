"""Kernels of the kind that whole loops become: right only if their barriers do their job."""

from dataclasses import dataclass

import numpy as np
from devices.handmade import get, put

from braze.codegen import elementwise
from braze.ir.functions import Fn
from braze.ir.ops import Elementwise
from braze.ir.types import F32
from braze.native.builder import constant


@dataclass(frozen=True)
class Ring:
    """On each trip, every item passes its word to a distant one of the same warp, group, cluster or grid."""

    scope: str
    groups: int
    items: int
    cluster: int = 1
    trips: int = 7
    in_scratch: bool = False

    @property
    def length(self):
        groups = {"group": 1, "cluster": self.cluster, "grid": self.groups}
        return 32 if self.scope == "warp" else groups[self.scope] * self.items

    @property
    def distance(self):
        return self.length // 2 + 1

    @property
    def launch(self):
        shape = {"groups": self.groups, "items": self.items, "cluster": self.cluster}
        return {**shape, "scratch": 4 * self.items * self.in_scratch, "cooperative": self.scope == "grid"}

    def start(self):
        return np.random.default_rng(0).integers(0, 2**30, self.groups * self.items, dtype=np.int32)

    def expected(self, words):
        rings = words.reshape(-1, self.length).copy()
        for trip in range(self.trips + 3):
            going = trip < self.trips + (np.arange(len(rings)) % 4 if self.scope == "warp" else 0)
            np.copyto(rings, np.roll(rings, -self.distance, 1) * 3 + trip, where=np.reshape(going, (-1, 1)))
        return rings.ravel()

    def body(self, narrowed=None):
        """Takes the words and a counter. The barrier at position `narrowed` in the loop is one scope too narrow."""

        def ring(item, f, words, counter):
            barriers = {"item": lambda: None, "warp": item.warp_barrier, "group": item.barrier}
            barriers |= {"cluster": item.cluster_barrier, "grid": lambda: item.grid_barrier(counter)}
            level = list(barriers).index(self.scope)
            first, second = (list(barriers.values())[level - (position == narrowed)] for position in range(2))

            number = f.add(f.mul(item.group, self.items), item.item)
            memory, own = (item.scratch, item.item) if self.in_scratch else (words, number)
            place = f.binary("urem", own, self.length)
            source = f.add(f.sub(own, place), f.binary("urem", f.add(place, self.distance), self.length))
            trips = constant("i32", self.trips)
            if self.scope == "warp":
                trips = f.add(trips, f.binary("and", f.binary("lshr", number, 5), 3))
            word = f.variable(get(item, words, number))
            with f.loop(0, trips) as trip:
                put(item, memory, own, word.get())
                first()
                word.set(f.add(f.mul(get(item, memory, source), 3), trip))
                second()
            put(item, words, number, word.get())

        return ring


def crowded(target, values, items):
    """Each item keeps `values` floats in a private array, across barriers and a call to the math library."""

    def crowd(item, f, x):
        array, last_row = f.stack(f"[{values} x float]"), f.offset(item.scratch, target.max_scratch_bytes - 4 * items)
        slots = [f.offset(array, row, "float") for row in range(values)]
        for row, slot in enumerate(slots):
            f.store(get(item, x, f.add(item.item, row * items), "float"), slot)
        with f.loop(0, constant("i32", 3)):
            put(item, last_row, item.item, f.load("float", slots[-1]))
            item.barrier()
            mirrored = get(item, last_row, f.sub(items - 1, item.item), "float")
            item.barrier()
            old = [elementwise.emit(f, target, Elementwise(Fn.CBRT, F32), [mirrored], F32)]
            old += [f.load("float", slot) for slot in slots[1:]]
            for row, slot in enumerate(slots):
                f.store(f.add(old[row], old[row - 1]), slot)
        for row, slot in enumerate(slots):
            put(item, x, f.add(item.item, row * items), f.load("float", slot))

    return crowd


def look_up(item, f, indices):
    """Each item's index becomes its product with the item's number, by way of a private table."""
    table = f.stack("[1000 x i32]")
    with f.loop(0, constant("i32", 1000)) as index:
        put(item, table, index, f.mul(index, item.item))
    item.barrier()
    put(item, indices, item.item, get(item, table, get(item, indices, item.item)))
