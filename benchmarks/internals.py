"""The measurements that need polyad's private modules.

Import this module only inside the function that uses it: a baseline may lack these names.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

from benchmarks.timing import time_call
from polyad.bounds import lower, split
from polyad.bounds.lbfgs import iterate_lbfgs
from polyad.bounds.proof import OptimalityProof, build_proof_from_model


def disable_proof():
    """Return a context manager in which `certify` skips the optimality proof."""
    return mock.patch.object(lower, build_proof_from_model.__name__, return_value=OptimalityProof())


@contextmanager
def record_split_step_times():
    """Yield a list that receives the seconds of each L-BFGS step of the split bound."""
    step_times = []

    def iter_timed_steps(*args, **kwargs):
        steps = iterate_lbfgs(*args, **kwargs)
        while True:
            seconds, step = time_call(partial(next, steps, None))
            if step is None:
                return
            step_times.append(seconds)
            yield step

    with mock.patch.object(split, iterate_lbfgs.__name__, iter_timed_steps):
        yield step_times
