"""Run it as: python examples/hello.py"""

import numpy as np

import rpcdist

with rpcdist.LocalCluster(3):
    print(rpcdist.rpc_sync("worker1", pow, args=(2, 10)))  # 1024
    numbers = rpcdist.remote("worker2", np.arange, args=(1_000_000,))  # the array stays on worker2
    print(numbers.rpc_sync().sum())  # 499999500000
    print(rpcdist.run_on_all(lambda: rpcdist.world().all_reduce(1)))  # {0: 3, 1: 3, 2: 3}
