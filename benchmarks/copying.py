import dask.array as da
import h5py
import zarr

import dask_zarrops as zo
from benchmarks.harness import ratio, row, seconds, table
from benchmarks.volumes import CHUNKS, LZ4, stored
from benchmarks.writing import race_writes

HDF5_LAYOUTS = {
    "uncompressed": {},
    "gzip": {"compression": "gzip"},
    "shuffle and gzip": {"compression": "gzip", "shuffle": True},
}


def run(bench):
    path = stored(bench, "lz4")
    table("Copying", "workload", "time", "over stock")
    took = race_writes(
        bench,
        {
            "stock": lambda target: da.from_zarr(path).to_zarr(target, compressors=LZ4),
            "ours": lambda target: zo.copy(path, target),
        },
    )
    row("Zarr, same layout", seconds(took["ours"]), ratio(took["stock"] / took["ours"]))
    for title in HDF5_LAYOUTS:
        _from_hdf5(bench, path, title)


def _from_hdf5(bench, path, title):
    """A quarter of the volume. Stock is given the chunks and codecs that the copy ends up with."""
    file = bench.folder / f"{title}.h5"
    if not file.exists():
        data = zarr.open_array(path, mode="r")[:128]
        with h5py.File(file, "w") as opened:
            opened.create_dataset("volume", data=data, chunks=CHUNKS, **HDF5_LAYOUTS[title])
    zo.copy(file / "volume", first := bench.fresh("first.zarr"))
    compressors = zarr.open_array(first).compressors or None

    def stock(target):
        with h5py.File(file) as opened:
            da.from_array(opened["volume"], CHUNKS).to_zarr(target, compressors=compressors)

    took = race_writes(
        bench, {"stock": stock, "ours": lambda target: zo.copy(file / "volume", target)}
    )
    row(f"HDF5, {title}", seconds(took["ours"]), ratio(took["stock"] / took["ours"]))
