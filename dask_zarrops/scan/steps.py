"""Elementwise operations and masks, as expressions of a stored array's values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from dask.base import tokenize

from dask_zarrops.kernels.blocks import DType, HostArray, flattened, kernels_for


@dataclass(frozen=True, eq=False)
class Expression:
    """``function(*arguments)``, of which some are expressions; with no function, the values."""

    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    name: str = "x"

    @cached_property
    def inputs(self) -> list["Expression"]:
        return [argument for argument in self.arguments if isinstance(argument, Expression)]

    @cached_property
    def token(self) -> str:
        # The types are spelled out because 1, 1.0 and np.uint8(1) promote differently.
        parts = [
            a.token if isinstance(a, Expression) else (repr(type(a)), a) for a in self.arguments
        ]
        return tokenize(self.function, parts, self.keywords)

    @cached_property
    def depth(self) -> int:
        return 1 + max((expression.depth for expression in self.inputs), default=0)

    def evaluate(self, values: HostArray) -> HostArray:
        order = self._order
        last_use = {used.token: step for step in order for used in step.inputs}
        known: dict[str, Any] = {}
        for step in order:
            arguments = [known[a.token] if isinstance(a, Expression) else a for a in step.arguments]
            known[step.token] = (
                step.function(*arguments, **step.keywords) if step.function else values
            )
            for used in step.inputs:
                if last_use[used.token] is step:
                    known.pop(used.token, None)
        return known[self.token]

    def describe(self) -> list[str]:
        return [step.name for step in self._order if step.function]

    @cached_property
    def _order(self) -> list["Expression"]:
        """Each distinct expression within this one, after its inputs."""
        ordered: dict[str, Expression] = {}

        def visit(expression: Expression) -> None:
            if expression.token not in ordered:
                for used in expression.inputs:
                    visit(used)
                ordered[expression.token] = expression

        visit(self)
        return list(ordered.values())


STORED = Expression()


@dataclass(frozen=True, eq=False)
class Steps:
    """Keep the values that pass each mask in turn, then compute ``value`` from them."""

    value: Expression = STORED
    masks: tuple[Expression, ...] = ()

    @cached_property
    def token(self) -> tuple[str, ...]:
        return tuple(expression.token for expression in (*self.masks, self.value))

    def __dask_tokenize__(self) -> object:
        return self.token

    def apply(
        self, values: HostArray, repeats: HostArray | None = None
    ) -> tuple[HostArray, HostArray | None]:
        """Run on flat values, and keep the count of each in step where they come from a table."""
        for mask in self.masks:
            keep = mask.evaluate(values)
            if repeats is None:
                values = kernels_for(values).compress(values, keep)
            else:
                values, repeats = values[keep], repeats[keep]
        if self.value.function is None:
            return values, repeats
        return flattened(self.value.evaluate(values)), repeats

    def dtype_from(self, stored: DType) -> DType:
        return self.value.evaluate(np.empty(0, stored)).dtype

    def describe(self) -> list[str]:
        masks = [f"mask({', '.join(mask.describe())})" for mask in self.masks]
        return masks + self.value.describe()
