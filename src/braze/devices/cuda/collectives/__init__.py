"""Collectives on GPUs: through NCCL, or by copies among the devices of one process."""
