"""Seeded climate, satellite and genotype data: smooth fields with noise, made once for each folder."""

import warnings

import h5py
import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, ZstdCodec
from zarr.codecs.numcodecs import Shuffle, Zlib

from benchmarks.volumes import LZ4


def _made(bench, name, fill):
    path = bench.folder / f"{name}.zarr"
    if not (path / "done").exists():
        group = zarr.create_group(bench.fresh(path.name))
        fill(group, np.random.default_rng(0))
        zarr.consolidate_metadata(group.store)
        (path / "done").touch()
    return str(path)


def _waves(random, height, width, count=6):
    """Between about -1 and 1."""
    y, x = np.ogrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    phases = random.uniform(0, 7, (count, 4))
    return sum(np.sin(2 * a * y + b) * np.sin(3 * c * x + d) for a, b, c, d in phases) / count**0.5


def climate(bench):
    """Three years of daily one-degree maps, ten to a chunk. ``sst`` is NaN over land."""
    days, height, width = (40, 18, 36) if bench.small else (1095, 180, 360)

    def fill(group, random):
        lat = np.linspace(-89.5, 89.5, height)
        axes = {"time": np.arange(days), "lat": lat, "lon": np.linspace(0.5, 359.5, width)}
        for name, values in axes.items():
            group.create_array(name, data=values, dimension_names=[name])
        group["time"].attrs["units"] = "days since 2001-01-01"
        warmth, land = np.cos(np.deg2rad(lat))[:, None], _waves(random, height, width) > 0.3
        season = np.sin(2 * np.pi * np.arange(days) / 365)[:, None, None] * lat[:, None] / 90
        means = {
            "t2m": 245 + 55 * warmth,
            "u": 4 * warmth,
            "v": 0 * warmth,
            "sst": 271 + 30 * warmth,
        }
        for name, mean in means.items():
            values = mean + 4 * _waves(random, height, width) + 8 * season
            values = values.astype("f4") + 2 * random.standard_normal(values.shape, "f4")
            values[:, land & (name == "sst")] = np.nan
            layout = {"chunks": (10, height, width), "compressors": LZ4, "fill_value": np.nan}
            group.create_array(name, data=values, dimension_names=[*axes], **layout)

    return _made(bench, "climate", fill)


def series(bench):
    """One long float32 signal."""

    def fill(group, random):
        values = random.standard_normal(1 << (12 if bench.small else 24), "f4").cumsum()
        group.create_array("signal", data=values, chunks=(1 << 19,), compressors=LZ4)

    return f"{_made(bench, 'series', fill)}/signal"


def table(bench):
    """Two million rows of five float32 readings, of which one in fifty is missing."""

    def fill(group, random):
        values = random.standard_normal((1 << (11 if bench.small else 21), 5), "f4").cumsum(axis=0)
        values[random.random(values.shape) < 0.02] = np.nan
        group.create_array("readings", data=values, chunks=(1 << 17, 5), compressors=LZ4)

    return f"{_made(bench, 'table', fill)}/readings"


VARIANTS = "large chunks", "float64", "noise", "Zstd"


def variant(bench, kind):
    """``sst`` and ``t2m`` stored in another way. A large chunk has a fifth of the record."""

    def fill(group, random):
        source = zarr.open_group(climate(bench))
        for name in "time", "lat", "lon":
            own = {"dimension_names": [name], "attributes": dict(source[name].attrs)}
            group.create_array(name, data=source[name][:], **own)
        for name in ("sst", "t2m") if kind == "large chunks" else ("sst",):
            values = source[name][:].astype("f8" if kind == "float64" else "f4")
            if kind == "noise":
                values *= np.exp(random.standard_normal(values.shape, "f4"))
            days = -(-len(values) // 5) if kind == "large chunks" else 10
            group.create_array(
                name,
                data=values,
                chunks=(days, *values.shape[1:]),
                compressors=ZstdCodec() if kind == "Zstd" else LZ4,
                fill_value=np.nan,
                dimension_names=["time", "lat", "lon"],
            )

    return _made(bench, f"climate {kind}".replace(" ", "-"), fill)


def satellite(bench):
    """A stack of scenes with two reflectance bands, and classes that say where clouds are."""
    scenes, side = (4, 128) if bench.small else (64, 1024)

    def fill(group, random):
        for name, mean in {"red": 900, "nir": 2600}.items():
            layout = {"chunks": (1, side // 2, side // 2), "compressors": ZstdCodec()}
            names = ["time", "y", "x"]
            band = group.create_array(
                name, shape=(scenes, side, side), dtype="u2", dimension_names=names, **layout
            )
            ground = mean * (1 + 0.3 * _waves(random, side, side))
            for scene in range(scenes):
                band[scene] = (
                    ground * random.uniform(0.8, 1.2) + random.normal(0, 40, ground.shape)
                ).clip(1)
        classes = group.create_array(
            "scl", shape=(scenes, side, side), dtype="u1", dimension_names=names, **layout
        )
        for scene in range(scenes):
            clouds = np.digitize(_waves(random, side, side), [-0.3, 0.2, 0.3, 0.6])
            classes[scene] = np.array([4, 5, 3, 8, 9], "u1")[clouds]

    return _made(bench, "satellite", fill)


def zones(height, width, count):
    """Each pixel's nearest of some seeded points."""
    y, x = np.random.default_rng(0).random((2, count)) * [[height], [width]]
    rows = (
        np.hypot(row - y, np.arange(width)[:, None] - x).argmin(axis=1) for row in range(height)
    )
    return np.stack([*rows])


def objects(bench, shape, chunks):
    """About 20,000 balls of many sizes, numbered in no order, on a background of zeros."""

    def fill(group, random):
        labels = np.zeros(shape, "u4")
        for label in random.permutation(200 if bench.small else 20_000) + 1:
            radius = random.integers(4, 14)
            box = tuple(
                slice(max(0, c - radius), min(n, c + radius + 1))
                for n in shape
                for c in [random.integers(n)]
            )
            distances = sum((axis - axis.mean()) ** 2 for axis in np.ogrid[box])
            labels[box][distances <= radius**2] = label
        group.create_array("labels", data=labels, chunks=chunks, compressors=ZstdCodec())

    return f"{_made(bench, 'objects', fill)}/labels"


def genotypes(bench):
    """Diploid calls, mostly of rare variants."""
    variants, samples = (1000, 200) if bench.small else (60_000, 2000)

    def fill(group, random):
        chunks, codec = (
            (variants // 12, samples // 2, 2),
            BloscCodec(cname="zstd", clevel=7, shuffle="bitshuffle"),
        )
        calls = group.create_array(
            "gt", shape=(variants, samples, 2), dtype="i1", chunks=chunks, compressors=codec
        )
        for start in range(0, variants, chunks[0]):
            rows = min(chunks[0], variants - start)
            frequencies = random.beta(0.2, 2, (rows, 1, 1)).astype("f4")
            calls[start : start + rows] = random.random((rows, samples, 2), "f4") < frequencies

    return _made(bench, "genotypes", fill)


PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 273.0, "_FillValue": -32767}


def yearly_files(bench):
    """``t2m`` packed into int16, in a netCDF-4 file for each year, with a map to a chunk."""

    def fill(group, _):
        t2m = xr.open_zarr(climate(bench)).t2m.drop_encoding().load()
        layout = {"zlib": True, "complevel": 4, "shuffle": True, "chunksizes": (1, *t2m.shape[1:])}
        for year, part in t2m.groupby("time.year"):
            part.to_netcdf(group.store.root / f"{year}.nc", encoding={"t2m": PACKED | layout})

    return f"{_made(bench, 'yearly', fill)}/*.nc"


def virtual(bench):
    """The same values in format 3, with the codecs that VirtualiZarr gives them."""

    def fill(group, _):
        with xr.open_mfdataset(yearly_files(bench), mask_and_scale=False) as files:
            values = files.t2m.values
        codecs = [Shuffle(elementsize=2), Zlib(level=4)]
        group.create_array("t2m", data=values, chunks=(1, *values.shape[1:]), compressors=codecs)

    with warnings.catch_warnings(action="ignore"):
        return f"{_made(bench, 'virtual', fill)}/t2m"


def hdf5_volume(bench, path):
    """The first half of a volume, as the dataset ``raw``."""

    def fill(group, _):
        volume = zarr.open_array(path)
        with h5py.File(group.store.root / "x.h5", "w") as file:
            chunks = tuple(map(min, (32, 128, 128), (volume.shape[0] // 2, *volume.shape[1:])))
            values = volume[: volume.shape[0] // 2]
            file.create_dataset("raw", data=values, chunks=chunks, compression="gzip")

    return f"{_made(bench, 'hdf5', fill)}/x.h5"
