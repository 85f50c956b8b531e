"""The ``examples`` command: small, seeded, made-up data sets for the manual."""

import os
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from itertools import product
from typing import Any

import click
import numpy as np
import zarr

from dask_zarrops.cli.sample import CAMERA_OFFSET
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.tables import printable, text_table

_SHAPE, _CHUNKS, _AXES = (16, 128, 128), (8, 64, 64), ["z", "y", "x"]
_NUCLEI = 30
_DAYS, _DEGREES = 3 * 365, 5
_VARIANTS, _SAMPLES, _VARIANT_CHUNK = 2000, 100, 250


def make_examples(folder: str, names: Iterable[str] = ()) -> None:
    """Make the named data sets, or else all. Nothing that is there already is touched."""
    folder = os.path.expanduser(folder)
    os.makedirs(folder, exist_ok=True)
    rows = []
    for name in names or EXAMPLES:
        make, about = EXAMPLES[name]
        path = os.path.join(folder, name)
        try:
            if os.path.lexists(path):
                about = "is there already, and is left as it is"
            else:
                make(path)
        except ImportError as error:
            about = f"not made: it needs {error.name}, from the netcdf extra"
        rows.append([name, about])
    click.echo(f"In {printable(os.path.abspath(folder))}:\n{text_table(rows, '<')}")


@cache
def _nuclei() -> tuple[HostArray, HostArray]:
    """A noisy volume of bright balls, and their labels."""
    random = np.random.default_rng(0)
    light, labels = np.full(_SHAPE, 20.0), np.zeros(_SHAPE, np.uint32)
    places = random.permutation(36)[:_NUCLEI]
    for label, place in enumerate(places, 1):
        centre = random.uniform(-2, 2, 3) + np.r_[8, 11 + 21 * np.array(divmod(place, 6))]
        axes = np.ogrid[tuple(map(slice, _SHAPE))]
        distance = np.sqrt(sum((axis - at) ** 2 for axis, at in zip(axes, centre)))
        radius = random.uniform(3.5, 7.5)
        light += random.uniform(0.7, 1.3) * 200 * radius / (1 + np.exp(3 * (distance - radius)))
        labels[distance < radius] = label
    return (CAMERA_OFFSET + random.poisson(light)).astype(np.uint16), labels


def _volume(path: str) -> None:
    zarr.create_array(path, data=_nuclei()[0], chunks=_CHUNKS, dimension_names=_AXES)


def _labels(path: str) -> None:
    zarr.create_array(path, data=_nuclei()[1], chunks=_CHUNKS, dimension_names=_AXES)


def _scan(path: str) -> None:
    with import_module("h5py").File(path, "w") as file:
        file.create_dataset("raw/volume", data=_nuclei()[0], chunks=_CHUNKS, compression="gzip")


def _image(path: str, planes: slice = slice(None)) -> None:
    volume = _nuclei()[0][planes]
    axes = [{"name": "c", "type": "channel"}, *({"name": n, "type": "space"} for n in _AXES)]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1.0] * 4}]}
    window = {"min": 0, "max": 65535, "start": 0, "end": 2000}
    colours = {"DAPI": "0000FF", "GFP": "00FF00"}
    ome: Any = {
        "version": "0.5",
        "multiscales": [{"axes": axes, "datasets": [level]}],
        "omero": {
            "channels": [{"label": n, "color": c, "window": window} for n, c in colours.items()]
        },
    }
    zarr.create_group(path, attributes={"ome": ome}).create_array(
        "0",
        data=np.stack([volume, volume[:, ::-1] // 3 + CAMERA_OFFSET]),
        chunks=(1, *_CHUNKS),
        dimension_names=["c", *_AXES],
    )


def _plate(path: str) -> None:
    """Write a plate in which each field is two planes of the image."""
    rows, columns = "AB", "12"
    wells = [
        {"path": f"{row}/{column}", "rowIndex": i, "columnIndex": j}
        for (i, row), (j, column) in product(enumerate(rows), enumerate(columns))
    ]
    names = {"rows": [{"name": n} for n in rows], "columns": [{"name": n} for n in columns]}
    plate: Any = {"version": "0.5", "plate": {**names, "wells": wells}}
    root = zarr.create_group(path, attributes={"ome": plate})
    for number, well in enumerate(wells):
        fields = {"version": "0.5", "well": {"images": [{"path": "0"}, {"path": "1"}]}}
        root.create_group(str(well["path"]), attributes={"ome": fields})
        for field in range(2):
            first = 4 * number + 2 * field
            _image(f"{path}/{well['path']}/{field}", slice(first, first + 2))


def _weather() -> Any:
    """Three years of daily temperatures, packed into 16 bits."""
    xarray, random = import_module("xarray"), np.random.default_rng(1)
    days = np.datetime64("2021-01-01", "ns") + np.arange(_DAYS) * np.timedelta64(1, "D")
    lat, lon = (np.arange(_DEGREES / 2 - end, end, _DEGREES) for end in (90, 180))
    north, east = np.deg2rad(lat)[:, None], np.deg2rad(lon)
    season = -np.cos(2 * np.pi * (np.arange(_DAYS)[:, None, None] - 15) / 365)
    inland = 1 + 0.6 * np.sin(2 * east + 3 * north)
    mean = 255 + 45 * np.cos(north) ** 2 + 14 * inland * np.sin(north) * season
    values = mean + random.normal(0, 2.5, mean.shape) * inland
    variable = ("time", "lat", "lon"), values, {"units": "K", "long_name": "temperature at 2 m"}
    dataset = xarray.Dataset({"t2m": variable}, {"time": days, "lat": lat, "lon": lon})
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 273.0, "_FillValue": -32767}
    dataset.t2m.encoding = packing
    return dataset


def _weather_zarr(path: str) -> None:
    _weather().chunk(time=30).to_zarr(path, zarr_format=2)


def _weather_netcdf(path: str) -> None:
    import_module("h5netcdf")
    dataset = _weather()
    dataset.t2m.encoding |= {"zlib": True, "chunksizes": (30, *dataset.t2m.shape[1:])}
    dataset.to_netcdf(path, engine="h5netcdf")


def _calls(path: str) -> None:
    """Biallelic sites on one contig, as VCF-Zarr."""
    random = np.random.default_rng(2)
    frequency = random.beta(0.3, 2, (_VARIANTS, 1, 1))
    position = (1000 + random.integers(1, 100, _VARIANTS).cumsum()).astype(np.int32)
    quality = random.uniform(0, 60, _VARIANTS).astype(np.float32)
    bases = random.permuted(np.tile(list("ACGT"), (_VARIANTS, 1)), axis=1)[:, :2]
    spans = enumerate(position.reshape(-1, _VARIANT_CHUNK))
    index = np.array([[n, 0, run[0], run[-1], run[-1], run.size] for n, run in spans], np.int32)
    genotype = (random.random((_VARIANTS, _SAMPLES, 2)) < frequency).astype(np.int8)
    arrays: dict[str, tuple[Any, str]] = {
        "call_genotype": (genotype, "variants samples ploidy"),
        "variant_allele": (bases, "variants alleles"),
        "variant_contig": (np.zeros(_VARIANTS, np.int8), "variants"),
        "variant_position": (position, "variants"),
        "variant_length": (np.ones(_VARIANTS, np.int8), "variants"),
        "variant_quality": (quality, "variants"),
        "variant_pass": (quality > 30, "variants"),
        "contig_id": (np.array(["chr1"]), "contigs"),
        "filter_id": (np.array(["PASS"]), "filters"),
        "sample_id": (np.array([f"S{n}" for n in range(_SAMPLES)]), "samples"),
        "region_index": (index, "region_index_values region_index_fields"),
    }
    group = zarr.create_group(path, zarr_format=2, attributes={"vcf_zarr_version": "0.4"})
    for name, (values, names) in arrays.items():
        first = _VARIANT_CHUNK if names.startswith("variants") else len(values)
        group.create_array(
            name,
            data=values.astype(np.dtypes.StringDType()) if values.dtype.kind == "U" else values,
            chunks=(first, *values.shape[1:]),
            fill_value=None,
            attributes={"_ARRAY_DIMENSIONS": names.split()},
        )


EXAMPLES: dict[str, tuple[Callable[[str], None], str]] = {
    "volume.zarr": (_volume, "a uint16 microscope volume of nuclei"),
    "labels.zarr": (_labels, "a label for each of them"),
    "scan.h5": (_scan, "that volume in HDF5, at raw/volume"),
    "image.ome.zarr": (_image, "an OME-Zarr image with two channels"),
    "plate.ome.zarr": (_plate, "a plate of such images, in four wells"),
    "weather.zarr": (_weather_zarr, "three years of daily temperature maps, for xarray"),
    "weather.nc": (_weather_netcdf, "the same in netCDF-4"),
    "calls.vcz": (_calls, "genotypes in VCF-Zarr"),
}
