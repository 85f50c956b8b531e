"""How many bytes the tasks of a scan would decode."""

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.plan.aggregations import GROUP_AXIS, Plan
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Spans
from dask_zarrops.planner.axes import GroupAxis, windows_of
from dask_zarrops.planner.costs.visits import Visited, visits_to


def visits_of_scan(plan: Plan, partition: Partition, settings: Settings) -> list[Visited]:
    visits: list[Visited] = []
    for segment in plan.segments:
        windows = windows_of(segment, settings)
        spans, task_counts = [], []
        for axis, (cuts, span) in enumerate(zip(partition.edges, segment.box)):
            edges = np.unique(cuts.clip(span.start, span.stop)) - span.start
            tasks = edges
            if windows.cuts_through_chunks(axis):
                edges = np.union1d(edges, windows.grids[axis].edges)
            spans.append(Spans.between(axis, edges))
            task_counts.append(tasks.size - 1)
            if any(windows.leads) and axis == windows.order[-1]:
                spans[-1] = spans[-1]._replace(resumes=~np.isin(edges[:-1], tasks))
            elif any(windows.leads):  # What is broadcast along it is read for every window.
                task_counts[-1] = max(task_counts[-1], windows.grids[axis].size + tasks.size - 2)
        inputs = [operand for read in windows.reads for operand in read.inputs]
        visits += visits_to(inputs, spans, task_counts)
    has_groups = plan.aggregations[0].groups is not None
    if not (has_groups and plan.segments) or partition.counts[GROUP_AXIS] == 1:
        return visits
    times = GroupAxis.of(plan, settings).visits(partition.cuts[GROUP_AXIS])
    return [visited._replace(total=visited.total * times) for visited in visits]
