"""The meeting that comes before a run over NCCL."""

from concurrent.futures import ThreadPoolExecutor

from braze.errors import DeviceError
from braze.runtime.distributed.peers import Place, start_run


def outcomes(*messages):
    """A rank whose message is None fails in place of coming."""

    def attend(peers, message):
        try:
            with peers.taking_part():
                if message is None:
                    raise DeviceError("no memory")
                return peers.meet(range(len(messages)), message)
        except DeviceError as error:
            return str(error)

    with ThreadPoolExecutor(len(messages)) as pool:
        return list(pool.map(attend, start_run([Place(id) for id in range(len(messages))], None), messages))


def test_all_get_the_first_message():
    assert outcomes(b"name", b"", b"name") == [b"name"] * 3


def test_all_hear_of_a_rank_that_fails():
    first, second, _ = outcomes(b"", b"", None)
    assert first == "A collective needs device 2, which has failed: no memory" and second.endswith(first)


def test_all_hear_that_the_programs_differ():
    assert all("running different programs" in outcome for outcome in outcomes(b"one", b"one", b"another"))
