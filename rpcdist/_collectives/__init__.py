"""Groups and their collectives.

A collective runs from the top down:

1. `_api/group.py` makes a `Collective`, and `comm/communicator.py` gives it its sequence number and its turn.
2. `comm/collective.py` calls the collective's function, such as `algorithms.reduce.all_reduce`.
3. That function checks its arguments against those of the other members (`comm/rounds.py`),
4. gets an algorithm from `algorithms/select.py`, with a schedule for it from `schedules/`,
5. and the algorithm moves the data over the communicator's transport (`transports/`), whose data channels pass it
   to a copy path (`_transport/data/paths/`).

Where the compiled module has given the communicator an engine (`engines.py`), that does steps 3 to 5 of usual calls.

Every rank here is a world rank, once `GroupRanks.resolve` has translated the user's. `op` is a reduction operator.
"""
