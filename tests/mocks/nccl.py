"""Stands for `nccl.bindings.nccl`, on main memory. A collective runs when its group of calls ends."""

import ctypes
import os
import threading
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np

UniqueId = SimpleNamespace(from_buffer=bytes)
_DTYPES = {1: np.dtype(np.uint8), 7: np.dtype(np.float32)}
_channels, _thread = {}, threading.local()


def get_unique_id():
    return os.urandom(128)


def comm_init_rank(size, name, rank):
    assert len(name) == 128 and 0 <= rank < size
    return SimpleNamespace(size=size, name=name, rank=rank)


def group_start():
    _thread.pending = []


def group_end():
    for finish in _thread.pending:
        finish()


def _channel(comm, source, target):
    return _channels.setdefault((comm.name, source, target), SimpleQueue())


def send(address, count, type, peer, comm, stream):
    _channel(comm, comm.rank, peer).put(ctypes.string_at(address, count * _DTYPES[type].itemsize))


def _receive(address, count, type, sources, comm):
    """The sum of one message from each source."""

    def finish():
        terms = [np.frombuffer(_channel(comm, source, comm.rank).get(timeout=10), _DTYPES[type]) for source in sources]
        total = np.sum(terms, 0, _DTYPES[type])
        assert total.size == count
        ctypes.memmove(address, total.ctypes.data, total.nbytes)

    _thread.pending.append(finish)


def recv(address, count, type, peer, comm, stream):
    _receive(address, count, type, [peer], comm)


def all_gather(source, destination, count, type, comm, stream):
    for peer in range(comm.size):
        send(source, count, type, peer, comm, stream)
        recv(destination + peer * count * _DTYPES[type].itemsize, count, type, peer, comm, stream)


def _sum(source, step, destination, count, type, operation, comm):
    assert operation == 0
    for peer in range(comm.size):
        send(source + peer * step, count, type, peer, comm, 0)
    _receive(destination, count, type, range(comm.size), comm)


def all_reduce(source, destination, count, type, operation, comm, stream):
    _sum(source, 0, destination, count, type, operation, comm)


def reduce_scatter(source, destination, count, type, operation, comm, stream):
    _sum(source, count * _DTYPES[type].itemsize, destination, count, type, operation, comm)
