import dask.array as da
import numpy as np
import zarr

import dask_zarrops as zo
from benchmarks import peers
from benchmarks.harness import ratio, row, seconds, table
from benchmarks.volumes import stored

WORKLOADS = {
    "lz4": "uint16, Blosc-LZ4, 2 MiB chunks",
    "zstd": "plain Zstd",
    "sharded": "sharded, 512 KiB inner chunks",
    "small": "64 KiB chunks",
    "sparse": "94% of chunks absent",
    "float32": "float32, 256 bins",
}


def stock(path, bins=255, limits=(0, 65535), **options):
    return da.histogram(da.from_zarr(path, **options), bins=bins, range=limits)[0].compute()


def hooked(*arguments):
    with zo.enable():
        return stock(*arguments)


def run(bench):
    table(
        "Histogram",
        "workload",
        "time",
        "over stock",
        "under the hook",
        "over the peer",
        "time over floor",
    )
    for name in WORKLOADS:
        _workload(bench, name)
    path = stored(bench, "lz4")
    _other_routes(bench, path)


def _workload(bench, name):
    title = WORKLOADS[name]
    # Bins 64 wide from 0, on which fast-histogram is exact too.
    arguments = (
        stored(bench, name),
        *((256, (0, 16384)) if name == "float32" else (255, (0, 65535))),
    )
    took = bench.race(
        {
            "stock": lambda: stock(*arguments),
            "ours": lambda: zo.histogram(*arguments)[0].compute(),
            "hook": lambda: hooked(*arguments),
            "peer": lambda: peers.tensorstore_histogram(*arguments),
            "floor": lambda: peers.decode_only(arguments[0]),
        }
    )
    row(
        title,
        seconds(took["ours"]),
        ratio(took["stock"] / took["ours"]),
        ratio(took["stock"] / took["hook"]),
        ratio(took["peer"] / took["ours"]),
        ratio(took["ours"] / took["floor"]),
    )


def _other_routes(bench, path):
    import boost_histogram
    import dask_histogram

    def with_zarrs():
        with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
            return stock(zarr.open_array(path, mode="r"))

    def with_dask_histogram():
        # Flat blocks, as it takes only 1-D arrays; half a unit down, so that no value is on an edge.
        x = da.from_zarr(path)
        flat = da.concatenate([block.reshape(-1) for block in x.blocks.ravel()])
        axis = boost_histogram.axis.Regular(255, -0.5, 65534.5)
        return dask_histogram.factory(flat, axes=(axis,)).compute().values().astype(np.int64)

    took = bench.race(
        {
            "zo.histogram": lambda: zo.histogram(path, 255, (0, 65535))[0].compute(),
            "dask-histogram": with_dask_histogram,
            "Dask with 128 MiB chunks": lambda: stock(path, chunks=(64, 1024, 1024)),
            "Dask with the zarrs pipeline": with_zarrs,
        }
    )
    table("Other routes, Blosc-LZ4", "route", "time over ours")
    for name in list(took)[1:]:
        row(name, ratio(took[name] / took["zo.histogram"]))
