import numpy as np
import pytest

import rpcdist


@pytest.mark.big(gib=8)
@pytest.mark.timeout(600)
@pytest.mark.ranks(80, timeout=300)
def test_eighty_ranks_join_reduce_and_shut_down():
    world = rpcdist.world()
    assert world.all_reduce(world.rank) == 79 * 80 // 2
    array = np.arange(500_000)
    assert np.array_equal(world.all_reduce(array + world.rank), 80 * array + 79 * 80 // 2)
    assert rpcdist.rpc_sync((world.rank + 1) % 80, rpcdist.get_worker_info).id == (world.rank + 1) % 80
