"""Fused attention and its gradient through cuDNN."""

from collections.abc import Sequence
from typing import Any

from braze.devices.cuda.libraries.cudnn.plans import Cudnn, GraphPlan, Handle, operand, result
from braze.errors import InvalidProgramError
from braze.runtime.libraries.attention import Sdpa

_ARGUMENTS = {"query": "q", "key": "k", "value": "v", "bias": "bias"}
_BACKWARD_ARGUMENTS = _ARGUMENTS | {"output": "o", "statistics": "stats", "d_output": "dO", "d_bias": "dBias"}
"""cuDNN's name for each tensor that it is handed. It returns the others."""
_FILLED = {"peak": "score_max", "total": "score_sum_exp"}
"""Results that it is handed too."""


def _describe(graph: Any, call: Sdpa) -> None:
    places = {part.role: (part.buffer, part.tensor) for part in call.parts}
    names = _BACKWARD_ARGUMENTS if call.is_backward else _ARGUMENTS
    arguments = {name: operand(graph, *places[role]) for role, name in names.items() if role in places}
    arguments |= {
        "attn_scale": float(call.scale),
        "diagonal_band_left_bound": None if call.band.before is None else call.band.before + 1,  # it is exclusive
        "diagonal_band_right_bound": call.band.after,
    }
    if call.is_backward:
        gradients = graph.sdpa_backward(**arguments, use_deterministic_algorithm=True)
        made = zip(("d_query", "d_key", "d_value"), gradients)
    else:
        for role in _FILLED.keys() & places:
            arguments[_FILLED[role]] = operand(graph, *places[role]).set_output(True)
        made = zip(("output", "statistics"), graph.sdpa(**arguments, generate_stats="statistics" in places))
    for role, tensor in made:
        if role in places:
            result(tensor, *places[role])


class AttentionPlan:
    def __init__(self, handle: Handle, call: Sdpa, workspace_limit: int) -> None:
        self._call = call
        self._piece = GraphPlan(handle, call.piece, _describe, workspace_limit)
        self.workspace_bytes = self._piece.workspace_bytes

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        for tensors in self._call.piece_addresses(addresses):
            self._piece.enqueue(tensors, workspace, stream)


class CudnnAttention(Cudnn):
    def build(self, call: Sdpa, workspace_limit: int) -> AttentionPlan:
        if problem := call.problem:
            raise InvalidProgramError(f"Invalid library call: {problem}, in {call}")
        return AttentionPlan(self.handle, call, workspace_limit)
