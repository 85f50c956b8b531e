"""Compiling the kernels of ``kernels.cu`` through CuPy, and sizing their launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.resources import files
from typing import Any

import numpy as np

from dask_zarrops.errors import DeviceError
from dask_zarrops.kernels.blocks import Block, DType, Filtered, namespace
from dask_zarrops.kernels.cuda.residency import beside

OPTIONS = ("--std=c++17",)

MAX_PER_LAUNCH = 1 << 31
"""Elements in one launch, which keeps the 32-bit counters in shared memory from overflowing."""

NULL = np.uintp(0)
"""For an array that a kernel can do without."""

_MAX_WINDOWS = 4
_WIDE = {"i32": "u32", "u32": "u32", "f32": "u32", "i64": "u64", "u64": "u64", "f64": "u64"}
_CUT_TYPES = [*(f"{t}, f64, {key}" for t, key in _WIDE.items()), "f32, f32, u32"]

INSTANTIATIONS = frozenset(
    f"{kernel}<{arguments}>"
    for kernels, choices in [
        (["count_values"], ["u8", "u16"]),
        (["count_slots", "find_slots"], _CUT_TYPES),
        (["add_at"], ["u64", "f64"]),
        (["extremes", "deviations"], list(_WIDE)),
        (["count_keys", "select_keys"], [f"{t}, {key}" for t, key in _WIDE.items()]),
        (["raise_at", "find_spans", "count_distinct"], ["u32", "u64"]),
        (["append_pairs"], ["u64"]),
        (["widen_all"], ["f32"]),
        (["find_other"], ["u8", "u16", "u32", "u64"]),
    ]
    for kernel in kernels
    for arguments in choices
)


def source() -> str:
    return files(__package__).joinpath("kernels.cu").read_text("utf-8")


def require_cupy() -> Any:
    """CuPy, with a device to run on."""
    advice = "set zarrops.device to 'auto' to compute on the CPU"
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            "zarrops.device is 'gpu', but CuPy is not installed where the task runs; "
            f"install the cuda12 or cuda13 extra, or {advice}"
        ) from error
    try:
        if cupy.cuda.runtime.getDeviceCount() > 0:
            return cupy
        cause = "none was found"
    except (ImportError, RuntimeError) as error:
        cause = str(error)
    raise DeviceError(f"zarrops.device is 'gpu', but CuPy has no CUDA device ({cause}); {advice}")


@dataclass(frozen=True)
class Device:
    number: int
    multiprocessors: int
    threads: int
    shared_bytes: int

    def blocks_for(self, values: Block) -> int:
        """Enough blocks of threads to fill the device, fewer when each would have little to do."""
        nbytes = int(values.size) * values.dtype.itemsize
        return max(1, min(2 * self.multiprocessors, nbytes // (256 * self.threads)))

    def run(
        self,
        kernel: str,
        types: tuple[DType, ...],
        values: Block,
        *arguments: Any,
        rows: int = 1,
        shared_bytes: int = 0,
    ) -> None:
        name = f"{kernel}<{', '.join(f'{t.kind}{8 * t.itemsize}' for t in types)}>"
        values, keep = (
            (values.values, values.keep) if isinstance(values, Filtered) else (values, NULL)
        )
        _kernel(name, self)(
            (self.blocks_for(values), rows),
            (self.threads,),
            (values, np.int64(values.size), keep, *arguments),
            shared_mem=shared_bytes,
        )

    def accumulate(
        self, kernel: str, types: tuple[DType, ...], values: Block, totals: Block, *arguments: Any
    ) -> None:
        """Run a counting kernel with as much of ``totals`` in shared memory as pays."""
        rows = -(-4 * totals.size // self.shared_bytes)
        window = -(-totals.size // rows)
        if rows > _MAX_WINDOWS:
            rows, window = 1, 0
        copies = 32
        while copies > 1 and 4 * window * copies > min(self.shared_bytes, 48 << 10):
            copies //= 2
        layout = np.int32(window), np.int32(copies), totals
        for part in launch_sized(values):
            shared = 4 * window * copies
            self.run(kernel, types, part, *layout, *arguments, rows=rows, shared_bytes=shared)


def launch_sized(values: Block) -> list[Block]:
    return [values[at : at + MAX_PER_LAUNCH] for at in range(0, values.size, MAX_PER_LAUNCH)]


@cache
def describe_device(number: int) -> Device:
    facts = import_module("cupy").cuda.Device(number).attributes
    return Device(
        number,
        multiprocessors=facts["MultiProcessorCount"],
        threads=min(1024, facts["MaxThreadsPerBlock"]),
        shared_bytes=facts["MaxSharedMemoryPerBlockOptin"],
    )


@contextmanager
def device_of(values: Block) -> Iterator[tuple[Any, Device]]:
    """Work beside the values, with CuPy and their device."""
    with beside(values):
        yield namespace(values), describe_device(values.device.id)


def check_toolkit(block: Block) -> None:
    """Raise an error that says what to install, before CuPy's own functions fail to compile."""
    with block.device:
        _kernel("find_other<u8>", describe_device(block.device.id))


@cache
def _kernel(name: str, device: Device) -> Any:
    if name not in INSTANTIATIONS:
        raise TypeError(f"there is no CUDA kernel {name}")
    cupy = import_module("cupy")
    try:
        module = cupy.RawModule(code=source(), options=OPTIONS, name_expressions=[name])
        kernel = module.get_function(name)
    except (ImportError, OSError, RuntimeError, cupy.cuda.compiler.CompileException) as error:
        raise DeviceError(
            f"CuPy cannot compile kernels where the task runs ({str(error).strip()[:300]}). It needs "
            "NVRTC and the CUDA headers, which the cuda12 and cuda13 extras install"
        ) from error
    kernel.max_dynamic_shared_size_bytes = device.shared_bytes
    return kernel
