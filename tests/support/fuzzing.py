"""``given``, with the plan's settings drawn too, so that small arrays get batches, trees and kernels."""

import inspect
from contextlib import contextmanager
from functools import wraps

import dask
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dask_zarrops.kernels import counter, cpu

PLANS = st.fixed_dictionaries(
    {
        "batch-size": st.sampled_from([16, 1024, 1 << 17, 1 << 20, 32 << 20]),
        "split-every": st.sampled_from([2, 3, 8]),
        "kernels": st.sampled_from([True, True, False]),
    }
)


@contextmanager
def planned(plan):
    """With ``kernels``, no block is too small for the compiled loops."""
    options = {f"zarrops.{name}": value for name, value in plan.items() if name != "kernels"}
    with dask.config.set(options), pytest.MonkeyPatch.context() as patch:
        if plan["kernels"]:
            patch.setattr(counter, "SPARSE_VALUES", 0)
            patch.setattr(cpu, "_FEW_VALUES", 0)
        yield


def fuzzed(*strategies):
    """The test's ``until_it_fails`` is the same without shrinking, for faults planted on purpose."""

    def decorate(test):
        def drawing():
            @wraps(test)
            def run(plan, drawn):
                with planned(plan):
                    test(*drawn)

            del run.__wrapped__
            run.__signature__ = inspect.signature(lambda plan, drawn: None)
            return given(PLANS, st.tuples(*strategies))(run)

        fuzzer = drawing()
        quick = settings(phases=[Phase.generate], report_multiple_bugs=False, max_examples=100)
        fuzzer.until_it_fails = quick(drawing())
        return fuzzer

    return decorate
