"""Reducing a task's box by compiled programs: see ``kernels.cpu.programs``.

A segment's work is one *leg*, or several if a state is carried through joined arrays. A leg has a
*stream*: its program, and the windows to run that on. A stream hands those to a *routine*, which also
reads them, or else goes through them in Python.

Importing this package loads Numba.
"""

from functools import partial
from math import prod

from dask_zarrops.execute.scans.programs.attempts import attempt
from dask_zarrops.execute.scans.programs.carrying import carrying_legs
from dask_zarrops.execute.scans.programs.legs import SegmentWork, only_leg
from dask_zarrops.storage.grid import shape_of

__all__ = ["SegmentWork", "add_by_programs"]


def add_by_programs(work: SegmentWork) -> bool:
    """Do the work and return True; or return False, having done nothing, if programs cannot."""
    legs = attempt(partial(carrying_legs, work)) or attempt(lambda: [only_leg(work)])
    if not legs:
        return False
    if not max(legs, key=lambda leg: prod(shape_of(leg.box))).stream.prepare():
        return False
    while legs:  # Each leg's buffers are freed before the next has any.
        legs.pop(0).run()
    return True
