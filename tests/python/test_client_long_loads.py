"""Loads that take long or end early. test_staged_path.py has the same for staged copies."""

from chunks import Event, open_cache, stored
from long_loads import LongLoads

from kvloft._fence import SLOTS


class TestDirect(LongLoads):
    copy_path = "direct"


def test_a_transfer_does_not_inherit_the_progress_of_an_earlier_one_in_its_slot(daemon, client):
    cache = open_cache(client)
    keys, buffer = stored(cache, 2), cache.host_buffer(2)
    lease = cache.lookup(keys, readers=SLOTS + 2).share()
    loads = []
    for _ in range(SLOTS):
        loads.append(cache.load(lease, buffer, [0, 1]))
        assert loads[-1].wait() == 2
    daemon.freeze()
    sent = cache.load(lease, buffer, [0, 1])
    unsent = cache.load(lease, buffer, [0, 1], event=Event())
    assert sent.cancel() and unsent.cancel()
    assert (loads[0].arrived, sent.arrived, unsent.arrived) == (2, 0, 0)
    daemon.thaw()
    store = cache.store(keys, buffer, [0, 1])
    assert (store.wait(), store.arrived) == (2, 0)
