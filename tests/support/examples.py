"""Run the examples of a Markdown page, in order, in the current folder.

``python`` blocks are run, and so is every line of an ``sh`` block that starts with ``zarrops``.
"""

import re
import shlex
import sys
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import zarr
from click.testing import CliRunner

import dask_zarrops as zo
from dask_zarrops.cli import main
from dask_zarrops.cli.sample import volume


def make_inputs():
    """The files that the pages take for granted."""
    data = volume((16, 128, 128), block=(8, 64, 64))
    zo.to_zarr(data, "volume.zarr", dimension_names=["z", "y", "x"])
    zo.to_zarr((data // 8 % 5).astype("u4"), "labels.zarr", dimension_names=["z", "y", "x"])
    with h5py.File("scan.h5", "w") as file:
        file.create_dataset(
            "raw/volume", data=data.compute(), chunks=(8, 64, 64), compression="gzip"
        )
    axes = [{"name": "c", "type": "channel"}, *({"name": name} for name in "zyx")]
    zarr.create_group(
        "image.ome.zarr",
        attributes={"ome": {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}},
    )
    zo.to_zarr(da.stack([data, data // 2]), "image.ome.zarr", component="0")
    random, calls = np.random.default_rng(0), zarr.create_group("calls.vcz")
    for name, values, names in [
        ("call_genotype", random.integers(0, 3, (900, 20), "i1"), ["variants", "samples"]),
        ("variant_quality", random.uniform(0, 60, 900), ["variants"]),
        ("variant_pass", random.random(900) < 0.5, ["variants"]),
    ]:
        calls.create_array(
            name, data=values, chunks=(100, 20)[: values.ndim], dimension_names=names
        )


def run_page(page):
    """Gives the number of examples that ran."""
    make_inputs()
    scope, count = {}, 0
    for language, code in re.findall(
        r"^```(python|sh)\n(.*?)^```", Path(page).read_text(), re.M | re.S
    ):
        if language == "python":
            exec(compile(code, str(page), "exec"), scope)
            count += 1
        for line in re.findall(r"^zarrops (?!demo)(.*)", code, re.M) if language == "sh" else ():
            result = CliRunner().invoke(main, shlex.split(line, comments=True))
            assert result.exit_code == 0, f"zarrops {line}: {result.output}"
            count += 1
    return count


if __name__ == "__main__":
    print(f"{run_page(sys.argv[1])} examples ran")
