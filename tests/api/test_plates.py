"""``summarize`` of an OME-Zarr plate, against NumPy."""

import csv
import json
import shutil

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import dask_zarrops as zo
from dask_zarrops.cli import main
from tests.support.arrays import noise

Q = [0.01, 0.5, 0.99]
ALIKE = {path: ((2, 3, 20, 30), ["DAPI", "GFP"]) for path in ("A/1/0", "A/1/1", "B/2/0")}
UNLIKE = {
    "A/1/0": ((2, 3, 20, 30), ["DAPI", "GFP"]),
    "A/1/1": ((2, 1, 25, 10), ["GFP", "DAPI"]),
    "B/2/0": ((3, 8, 9), ["=RFP", "DAPI", "DAPI"]),
}


def plate_of(path, fields, dtype="u2", zarr_format=3):
    """Return the values of each field's channels."""

    def group(name, ome):
        attributes = {"ome": ome} if zarr_format == 3 else ome
        return zarr.create_group(path / name, zarr_format=zarr_format, attributes=attributes)

    wells = {name[:3]: [field[4:] for field in fields if field[:3] == name[:3]] for name in fields}
    group("", {"plate": {"wells": [{"path": well} for well in wells]}})
    for well, names in wells.items():
        group(well, {"well": {"images": [{"path": name} for name in names]}})
    values = {}
    for seed, (name, (shape, channels)) in enumerate(fields.items()):
        axes = [{"name": "c", "type": "channel"}, *({"name": n} for n in "zyx"[4 - len(shape) :])]
        pyramid = {"axes": axes, "datasets": [{"path": "0"}]}
        image = group(
            name,
            {"multiscales": [pyramid], "omero": {"channels": [{"label": n} for n in channels]}},
        )
        data = noise(shape, dtype, seed)
        image.create_array("0", data=data, chunks=(1, *shape[1:-1], 8))
        names = [f"{n} (2)" if n in channels[:at] else n for at, n in enumerate(channels)]
        values |= {(name[:3], name[4:], channel): pixels for channel, pixels in zip(names, data)}
    return values


@pytest.mark.parametrize(("dtype", "zarr_format"), [("u2", 3), ("f4", 2)])
@pytest.mark.parametrize("fields", [ALIKE, UNLIKE], ids=["alike", "unlike"])
def test_each_field_and_the_whole_plate(tmp_path, fields, dtype, zarr_format):
    values = plate_of(tmp_path, fields, dtype, zarr_format)
    summary = zo.summarize(tmp_path, q=Q, ignore=0).compute()
    table = summary.table
    assert list(zip(table["well"], table["field"], table["channel"])) == list(values)
    for row, ((well, field, channel), everything) in enumerate(values.items()):
        pixels = everything[everything != 0].astype(float)
        reported = [
            table[name][row] for name in ("count", "missing", "min", "max", "mean", "q 0.99")
        ]
        expected = (
            pixels.size,
            everything.size - pixels.size,
            pixels.min(),
            pixels.max(),
            pixels.mean(),
            np.quantile(pixels, 0.99),
        )
        np.testing.assert_allclose(reported, expected, rtol=1e-6)
        assert summary[f"{well}/{field}"][channel].count == pixels.size
    for channel, window in summary.windows.items():
        pixels = np.concatenate([v.ravel() for key, v in values.items() if key[2] == channel])
        np.testing.assert_allclose(
            window, np.quantile(pixels[pixels != 0], [0.01, 0.99]), rtol=1e-6
        )
        assert summary.plate[channel].missing == (pixels == 0).sum()


def test_each_chunk_is_read_once_with_the_plugin_on_or_off(tmp_path):
    plate_of(tmp_path, ALIKE)
    for _ in range(2):
        with zo.profile() as measured:
            zo.summarize(tmp_path).compute()
        assert measured.chunks["decoded"] == 3 * 2 * 4
        zo.enable()


def test_a_region_is_of_each_field(tmp_path):
    values = plate_of(tmp_path, ALIKE)
    table = zo.summarize(tmp_path, region=np.s_[1:, 0, :5]).compute().table
    assert table["max"].tolist() == [
        pixels[0, :5].max() for key, pixels in values.items() if key[2] == "GFP"
    ]


def test_the_command_prints_it_and_saves_it(tmp_path):
    values, out = plate_of(tmp_path / "p", UNLIKE), tmp_path / "out.csv"
    printed = CliRunner().invoke(main, ["summarize", f"{tmp_path}/p", "--output", str(out)]).output
    assert printed.count("B/2") == 3
    assert "the whole plate" in printed
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [float(row["max"]) for row in rows] == [pixels.max() for pixels in values.values()]
    assert rows[4]["channel"] == "'=RFP"
    assert float(rows[4]["plate window high"]) == pytest.approx(
        np.quantile(values["B/2", "0", "=RFP"], 0.999)
    )
    reported = json.loads(CliRunner().invoke(main, ["summarize", f"{tmp_path}/p", "--json"]).stdout)
    assert (reported["version"], reported["table"]["count"]) == (
        1,
        [pixels.size for pixels in values.values()],
    )


def test_what_is_refused_names_the_way_out(tmp_path):
    plate_of(tmp_path, ALIKE)
    with pytest.raises(
        zo.SourceError, match="is a plate, which only summarize takes whole.*/A/1/0"
    ):
        zo.histogram(tmp_path)
    with pytest.raises(zo.SourceError, match="is a well; add one of its fields to the path: 0, 1"):
        zo.summarize(tmp_path / "A/1")
    with pytest.raises(ValueError, match="for axis or where, name one field"):
        zo.summarize(tmp_path, axis=0)
    shutil.rmtree(tmp_path / "A/1/1")
    with pytest.raises(zo.SourceNotFoundError, match="the well A/1 of this plate is incomplete"):
        zo.summarize(tmp_path)
    zarr.open_group(tmp_path).attrs["ome"] = {"plate": {"wells": [{"path": "../other"}]}}
    with pytest.raises(zo.SourceError, match="not a path within the plate"):
        zo.summarize(tmp_path)
