"""A ``Reduce`` node as two programs: one adds a window into states, and one makes values of those."""

from typing import Any

import numpy as np

from dask_zarrops.execute.scans.programs.inputs import ProgramInputs
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Targets
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.kernels.cpu.programs.program import Offsets, Program
from dask_zarrops.kernels.cpu.programs.registers import Register
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.expressions import Evaluator, Expr
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.reducers.base import VALUES, Partial, Progress


def add_reduction(
    node: Reduce, terms: Terms[Expr], room: Shape, inputs: ProgramInputs
) -> tuple[Program, HostArray]:
    """Add a node's steps and reducers to the inputs' program, for windows of up to this shape.

    Return the program that is to follow it on each window, and the array that it puts the values in.
    """
    kept = node.grouping.kept
    tile = tuple(length if axis in kept else 1 for axis, length in enumerate(room))
    targets = Targets(tile, (0,) * len(tile), tile)
    cells = Offsets(0, targets.steps, {}, is_in_window=True)
    batch = inputs.batch(terms, Evaluator(inputs.register, ndim=1), room, targets, cells)
    states = {}
    for reducer in node.statistic.first():
        states[type(reducer)] = reducer.start(targets.size)
        reducer.update(states[type(reducer)], batch)
    values = np.empty([room[axis] for axis in kept], node.dtype)
    return _finishing(node, states, values.reshape(-1)), values


def _finishing(node: Reduce, states: dict[type, Any], out: HostArray) -> Program:
    """Return the program that puts each cell's value in ``out``, and then starts its state afresh.

    A state is an array, or a named tuple of arrays and None.
    """
    program, initial_values = Program(1), []

    def register_for(array: HostArray | None) -> Any:
        if array is None:
            return None
        initial_values.append((Register.of_flat(program, array), array[0]))
        return initial_values[-1][0]

    registers: dict[type, object] = {
        kind: type(state)(*map(register_for, state))
        if isinstance(state, tuple)
        else register_for(state)
        for kind, state in states.items()
    }
    progress = Progress(out.size, (Partial(states=registers),), (), Backend.COMPILED)
    Register.of_flat(program, out).assign(node.statistic.result(progress).fields[VALUES])
    for register, value in initial_values:
        register.assign(value)
    return program
