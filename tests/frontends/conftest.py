import pytest

from dask_zarrops.planner.costs import outlines


@pytest.fixture(autouse=True)
def free_planning(monkeypatch):
    """Otherwise most arrays here would be too small to read twice, whatever else was true."""
    monkeypatch.setattr(outlines, "_PLANNING_TASKS", 0)
