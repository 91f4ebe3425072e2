"""Runs one script in several processes that form a job, all on this machine's loopback interface."""

import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor

from pjrt_support import run_script

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
_START = """
import os, sys, time, jax, jax.numpy as jnp, numpy as np
from jax.sharding import PartitionSpec as P
jax.distributed.initialize({0!r}, {1}, {2}, cluster_detection_method="deactivate", coordinator_bind_address={0!r})
me = {2}
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def run_together(scripts, **environment):
    with ThreadPoolExecutor(len(scripts)) as pool:
        return list(pool.map(lambda script: run_script(script, **LOOPBACK, **environment), scripts))


def run_job(script, processes=2, **environment):
    """The script finds `jax.distributed` initialised, and its own number in `me`."""
    address, script = free_address(), textwrap.dedent(script)
    return run_together([_START.format(address, processes, me) + script for me in range(processes)], **environment)
