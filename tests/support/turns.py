from mpi4py import MPI


def in_turns(cases):
    """Share slow cases among the runs on 1, 2 and 3 ranks, so that each runs once."""
    return list(cases)[(MPI.COMM_WORLD.size - 1) % 3 :: 3]
