"""``given``, with the plan's settings drawn too, so that small arrays get batches, trees and kernels."""

import inspect
from contextlib import contextmanager
from functools import wraps

import dask
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dask_zarrops.execute import reading
from dask_zarrops.execute.scans import tables, tasks
from dask_zarrops.kernels import counter, strips
from dask_zarrops.kernels.cpu import cells, counting
from dask_zarrops.kernels.cpu.programs import program
from dask_zarrops.kernels.generic import counting as generic_counting
from dask_zarrops.kernels.generic import groups
from dask_zarrops.planner import windows
from dask_zarrops.planner.costs import comparison

PLANS = st.fixed_dictionaries(
    {
        "batch-size": st.sampled_from([16, 1024, 1 << 17, 1 << 20, 32 << 20]),
        "split-every": st.sampled_from([2, 3, 8]),
        "task-memory": st.sampled_from([1 << 16, 1 << 22, 128 << 20]),
        "min-compile-size": st.sampled_from([0, 0, 32 << 20]),
        "window": st.sampled_from([1, 300, 1 << 20]),
        "strip": st.sampled_from([56, 1000, 1 << 19]),
    }
)


@contextmanager
def planned(plan):
    """Where kernels are compiled, no block is too small for them."""
    options = {
        f"zarrops.{name}": value for name, value in plan.items() if name not in ("strip", "window")
    }
    with dask.config.set(options), pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "_TASK_OVER_WINDOW", max(1, plan["task-memory"] // plan["window"]))
        # Tiny tasks stand for large ones here, so the time to start each must not rule them out.
        patch.setattr(comparison, "_TASKS_TO_START_READING", 0)
        patch.setattr(reading, "STRIP_BYTES", plan["strip"])
        patch.setattr(strips, "_MIN_RUN", plan["strip"] // 8)
        patch.setattr(groups, "_STRIP_VALUES", plan["strip"])
        if not plan["min-compile-size"]:
            patch.setattr(counter, "SPARSE_VALUES", 0)
            patch.setattr(generic_counting, "SPARSE_VALUES", plan["strip"] // 8)
            patch.setattr(counting, "_FEW_VALUES", 0)
            patch.setattr(cells, "_MIN_VALUES", 0)
            patch.setattr(tables, "_MIN_ROW", 3)
        yield


@contextmanager
def programs_for_all():
    """No box is too small for a compiled program, and no row too short."""
    with dask.config.set({"zarrops.min-compile-size": 0}), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "MIN_PROGRAM_VALUES", 0)
        patch.setattr(program, "_MIN_ROW", 0)
        patch.setattr(program, "_MIN_PATCH", 0)
        patch.setattr("dask_zarrops.execute.scans.cells.SHORT_ROW", 2)
        yield


def fuzzed(*strategies, examples=1):
    """The test's ``until_it_fails`` is the same without shrinking, for faults planted on purpose.

    It runs ``examples`` times as many as other tests.
    """

    def decorate(test):
        def drawing():
            @wraps(test)
            def run(plan, drawn):
                with planned(plan):
                    test(*drawn)

            del run.__wrapped__
            run.__signature__ = inspect.signature(lambda plan, drawn: None)
            return given(PLANS, st.tuples(*strategies))(run)

        fuzzer = settings(max_examples=int(examples * settings().max_examples))(drawing())
        quick = settings(phases=[Phase.generate], report_multiple_bugs=False, max_examples=400)
        fuzzer.until_it_fails = quick(drawing())
        return fuzzer

    return decorate
