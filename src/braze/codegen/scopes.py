"""Says under which of the user's modules and `named_scope`s each thunk is shown."""

from collections.abc import Iterator, Mapping, Sequence

from braze.plan.memory.buffers import Action, Joint, Placed
from braze.runtime.executable.thunks import Thunk, sequences

Scopes = tuple[str, ...]


def _own_scopes(action: Action | None) -> Scopes:
    """A fused kernel goes by its largest result."""
    members = action.members if isinstance(action, Placed | Joint) else ()
    written = [value for placed in members for value in placed.step.writes]
    named = [value for value in written if value.node.source.scopes]
    return max(named, key=lambda value: value.type.nbytes).node.source.scopes if named else ()


def _joined(outer: Scopes, inner: Scopes) -> Scopes:
    """A loop's steps know the scopes of their own function, which may be only the last of the loop's."""
    shared = next(count for count in range(len(outer), -1, -1) if outer[len(outer) - count :] == inner[:count])
    return outer + inner[shared:]


def leaf_scopes(thunks: Sequence[Thunk], actions: Mapping[int, Action], outer: Scopes = ()) -> Iterator[str]:
    """`actions` has what each thunk was made from, by the thunk's `id`."""
    for thunk in thunks:
        scopes = _joined(outer, _own_scopes(actions.get(id(thunk))))
        for sequence in sequences(thunk):
            yield from leaf_scopes(sequence, actions, scopes)
        if not sequences(thunk):
            yield "/".join(scopes[1:] if scopes and scopes[0].startswith("jit(") else scopes)  # the program's own name
