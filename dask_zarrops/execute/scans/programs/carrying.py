"""Programs that go through the input of a ``Carried`` node, and so carry its state themselves."""

from dataclasses import replace
from math import prod

from dask_zarrops.execute.scans.programs.attempts import Unsuited
from dask_zarrops.execute.scans.programs.inputs import ProgramInputs
from dask_zarrops.execute.scans.programs.legs import Leg, SegmentWork
from dask_zarrops.execute.scans.programs.streams import Stream
from dask_zarrops.kernels.batches import Targets
from dask_zarrops.kernels.cpu.programs.program import Offsets
from dask_zarrops.kernels.cpu.programs.registers import Lines, Register
from dask_zarrops.plan.aggregations import PlanSegment, Terms
from dask_zarrops.plan.boxes import intersection, relative
from dask_zarrops.plan.expressions import Evaluator, Input
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.positions import Positions
from dask_zarrops.plan.sources import Node
from dask_zarrops.plan.views import ArrayView, Segment
from dask_zarrops.planner.axes import windows_of
from dask_zarrops.planner.windows import Windows
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region, shape_of, whole


def carrying_legs(work: SegmentWork) -> list[Leg]:
    """Return a leg for each segment of the node's input, in order; none unless only such a node is read."""
    inputs = work.accumulator.inputs_besides_labels
    read = [operand for operand in inputs if isinstance(operand.source, StoredArray | Node)]
    if len(read) != 1 or len(work.parts) != 1 or not isinstance(node := read[0].source, Carried):
        return []
    (operand,) = read
    axis, span = _carried_axis(node, operand)
    view = _input_of(node, operand)
    lines = prod(shape_of(work.box)) // len(work.box[axis])
    if view.nodes or lines * node.line_bytes > work.max_held_bytes:
        raise Unsuited("the state is large, or follows another node")
    wanted = span[work.box[axis].start : work.box[axis].stop]
    needed = _with_span(work.box, axis, range(max(0, wanted.start - node.lead), wanted.stop))
    segments = sorted(view.tree.meeting(needed), key=lambda segment: segment.box[axis].start)
    # All the legs are built before the first runs, so they share the room for what is held.
    held_bytes = work.max_held_bytes // len(segments)
    stepper = node.stepper(lines, work.reader.backend)
    legs = []
    for segment in segments:
        part = intersection(needed, segment.box)
        stream = _stream_through(segment, part, work, held_bytes)
        values = Evaluator(stream.register, ndim=1).array(segment.expression)
        values = Register.of(stream.inputs.program, values, node.dtype)
        stepped = stepper(0, _lines_of(values, relative(part, needed), needed, axis))
        along = range(part[axis].start - span.start, part[axis].stop - span.start)
        leg = Leg(work, _with_span(part, axis, along), stream)
        leg.add_reducers(Evaluator(leg.held, ndim=1, known={operand.token: stepped}))
        legs.append(leg)
    return legs


def _carried_axis(node: Carried, operand: Input) -> tuple[int, range]:
    """Return the operand's axis that the state is carried along, and the node's positions on it."""
    if None in operand.axes or node.axis not in operand.axes[:-1]:
        raise Unsuited("the state is broadcast, or carried along the last axis")
    span = operand.positions[node.axis]
    if not isinstance(span, range) or span.step != 1:
        raise Unsuited("positions are skipped or reordered along the carried axis")
    return operand.axes.index(node.axis), span


def _with_span(box: Region, axis: int, span: range) -> Region:
    return *box[:axis], span, *box[axis + 1 :]


def _stream_through(segment: Segment, part: Region, work: SegmentWork, held_bytes: int) -> Stream:
    """Return a new program's stream, which goes in order through a part of the node's input."""
    inputs = ProgramInputs(len(part), work.reader, held_bytes)
    box, windows = relative(part, segment.box), _windows_of(segment, work)
    return Stream(inputs, box, [whole(shape_of(part))], windows, is_in_order=True)


def _windows_of(segment: Segment, work: SegmentWork) -> Windows:
    as_plan = PlanSegment(segment.box, (Terms((segment.expression,)),))
    windows = replace(windows_of(as_plan, work.scan.settings), may_compile=True)
    if any(map(windows.cuts_through_chunks, range(len(segment.box)))):
        raise Unsuited(
            "its windows might decode more than the node's boxes, which the cost model counted"
        )
    return windows


def _input_of(node: Carried, operand: Input) -> ArrayView:
    """Return what an operand's values are made from, with its axes, and all of the carried one."""
    index: list[Positions | int] = [
        positions if node_axis in operand.axes else operand.region[node_axis][0]
        for node_axis, positions in enumerate(operand.positions)
    ]
    index[node.axis] = range(node.shape[node.axis])
    axes = [node_axis for node_axis in operand.axes if node_axis is not None]
    return node.view.indexed(tuple(index)).transposed(list(map(sorted(axes).index, axes)))


def _lines_of(values: Register, part: Region, all_lines: Region, axis: int) -> Lines:
    """Return a register with each row's place in a state that has the lines of the box ``all_lines``.

    The register goes through a ``part`` of that box, counted from its corner.
    """
    across = tuple(1 if other == axis else len(span) for other, span in enumerate(all_lines))
    corner = tuple(0 if other == axis else span.start for other, span in enumerate(part))
    lines = Targets(across, corner, across)
    strides = [0 if other == axis else stride for other, stride in enumerate(lines.strides)]
    steps = [int(other == axis) for other in range(len(all_lines))]
    positions = Offsets(all_lines[axis].start + part[axis].start, steps, {})
    numbers = values.program.numbers
    return Lines(values, numbers(positions), numbers(Offsets(lines.first, strides, {})))
