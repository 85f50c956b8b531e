import os

import numpy as np
import pytest
import zarr
from ome_zarr_models import v04, v05

import dask_zarrops as zo
from tests.support.arrays import assert_same, noise

DATA = noise((2, 6, 8), "u2")
AXES = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space"} for name in "yx")]
SCALE = {"type": "scale", "scale": [1, 1, 1]}
WINDOW = {"min": 0, "max": 9, "start": 0, "end": 9}
OMERO = {"channels": [{"label": n, "color": "FF0000", "window": WINDOW} for n in ("DAPI", "GFP")]}


def image(path, version="0.4", **attributes):
    pyramid = {"axes": AXES, "datasets": [{"path": "0", "coordinateTransformations": [SCALE]}]}
    attributes |= {"multiscales": [{"version": version, **pyramid}], "omero": OMERO, "note": 1}
    group = zarr.create_group(path, zarr_format=2, attributes=attributes)
    group.create_array("0", data=DATA, chunks=(1, 3, 4))


def test_an_image_with_labels_is_valid_in_either_format():
    image("a")
    zarr.create_group("a/labels", zarr_format=2, attributes={"labels": ["cells"]})
    image("a/labels/cells", **{"image-label": {"version": "0.4"}})
    zo.copy("a", "b", zarr_format=3, chunks={"y": -1}, verify=True)
    zo.copy("b", "c", zarr_format=2, verify=True)
    for path, model in [("b", v05.Image), ("c", v04.Image)]:
        assert model.from_zarr(group := zarr.open_group(path)).labels.attributes
        assert (group.attrs["note"], group["0"].chunks) == (1, (1, 6, 4))
        assert zo.summarize(path).compute()["GFP"].max == DATA[1].max()
    v05.ImageLabel.from_zarr(zarr.open_group("b/labels/cells"))
    assert zarr.open("c/0").metadata.dimension_separator == "/"
    assert zarr.open("c").attrs["multiscales"] == zarr.open("a").attrs["multiscales"]


def test_a_plate():
    plate = {"version": "0.4", "rows": [{"name": "A"}], "columns": [{"name": "1"}]}
    plate["wells"] = [{"path": "A/1", "rowIndex": 0, "columnIndex": 0}]
    root = zarr.create_group("a", zarr_format=2, attributes={"plate": plate})
    root.create_group("A/1", attributes={"well": {"version": "0.4", "images": [{"path": "0"}]}})
    image("a/A/1/0")
    zo.copy("a", "b", zarr_format=3)
    assert zarr.open("b").attrs["ome"]["plate"]["wells"] == plate["wells"]
    v05.Well.from_zarr(zarr.open_group("b/A/1"))
    zo.copy("b", "c", zarr_format=2)
    assert v04.HCS.from_zarr(zarr.open_group("c")).n_wells == 1


def test_other_versions_are_reported_and_left():
    image("a", version="0.3")
    with pytest.warns(zo.NotCarriedWarning, match="version 0.3"):
        zo.copy("a", "b", zarr_format=3)
    assert dict(zarr.open("b").attrs) == dict(zarr.open("a").attrs)


def test_every_pyramid_of_an_image_is_converted_and_filtered():
    image("a")
    group = zarr.open_group("a")
    (first,) = group.attrs["multiscales"]
    second = {**first, "datasets": [{"path": "other", "coordinateTransformations": [SCALE]}]}
    group.attrs["multiscales"] = [first, second]
    group.create_array("other", data=DATA)
    zo.copy("a", "b", zarr_format=3, where={"c": np.array([False, True])})
    v05.Image.from_zarr(zarr.open_group("b"))
    assert_same(zarr.open("b/other")[:], DATA[1:])
    assert zo.summarize("b").compute().channels == ("GFP",)


def test_filtering_channels_keeps_their_names(zarr_format):
    image("a")
    zo.copy("a", "b", zarr_format=zarr_format)
    zo.copy("b", "c", where={"c": np.array([False, True])})
    assert zo.summarize("c").compute().channels == ("GFP",)


@pytest.mark.parametrize("output", ["own", {"name": "own"}])
def test_reading_version_06(output):
    level = {"path": "s0", "coordinateTransformations": [{**SCALE, "output": output}]}
    systems = [{"name": "atlas", "axes": AXES[::-1]}, {"name": "own", "axes": AXES}]
    ome = {"version": "0.6", "multiscales": [{"coordinateSystems": systems, "datasets": [level]}]}
    zarr.create_group("a", attributes={"ome": ome}).create_array("s0", data=DATA)
    assert_same(zo.max("a").compute(), DATA.max(axis=(1, 2)))
    with pytest.warns(zo.NotCarriedWarning, match="version 0.6"):
        zo.copy("a", "b", zarr_format=2)


def test_reading_what_bioformats2raw_writes():
    root = zarr.create_group("a", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    image("a/0")
    assert zo.summarize("a").compute().channels == ("DAPI", "GFP")
    image("a/scene")
    root.create_group("OME", attributes={"series": ["0", "scene"]})
    zo.copy("a", "b", zarr_format=3)
    for path in "ab":
        with pytest.warns(UserWarning, match="several images.*/scene"):
            assert_same(zo.max(path).compute(), DATA.max(axis=(1, 2)))


def pyramid(path, centred):
    """Three levels along z and x, whose values are their own positions along x."""
    axes = [{"name": name, "type": "space"} for name in "zx"]
    levels = []
    group = zarr.create_group(path)
    for level, factor in enumerate([1, 2, 4]):
        scale, start = [3.0, 0.5 * factor], [1.0, 10 + centred * 0.25 * (factor - 1)]
        places = np.broadcast_to(start[1] + scale[1] * np.arange(32 // factor), (6, 32 // factor))
        group.create_array(str(level), data=places, dimension_names=["z", "x"])
        steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": start}]
        levels.append({"path": str(level), "coordinateTransformations": steps})
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": levels}]}


def keeping(length, kept):
    return np.isin(np.arange(length), np.arange(length)[kept])


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    ("kept", "lengths"),
    [(np.s_[8:24], [16, 8, 4]), (np.s_[3::2], [15, 8, 4]), (np.s_[5:6], [1, 1, 1])],
)
def test_a_filter_keeps_every_level_in_its_place(centred, kept, lengths):
    pyramid("a", centred)
    zo.copy("a", "b", where={"x": keeping(32, kept), "z": keeping(6, np.s_[1::2])}, verify=True)
    v05.Image.from_zarr(group := zarr.open_group("b"))
    for level, length in zip(group.attrs["ome"]["multiscales"][0]["datasets"], lengths):
        scale, start = (step[step["type"]] for step in level["coordinateTransformations"])
        assert (scale[0], start[0]) == (6, 4)
        assert_same(group[level["path"]][0], start[1] + scale[1] * np.arange(length))


@pytest.mark.parametrize(("name", "length"), [("z", 6), ("x", 32)])
def test_a_filter_that_a_scale_cannot_describe_is_refused(name, length):
    pyramid("a", centred=False)
    with pytest.raises(ValueError, match="not evenly spaced"):
        zo.copy("a", "b", where={name: keeping(length, [0, 1, 3])})
    assert not os.path.exists("b")


def test_filtering_version_06():
    steps = [{**SCALE, "input": "s0", "output": "own"}]
    levels = [{"path": "s0", "coordinateTransformations": steps}]
    pyramids = [{"coordinateSystems": [{"name": "own", "axes": AXES}], "datasets": levels}]
    group = zarr.create_group("a", attributes={"ome": {"version": "0.6", "multiscales": pyramids}})
    group.create_array("s0", data=DATA)
    zo.copy("a", "b", where={"y": keeping(6, np.s_[2:])})
    (level,) = zarr.open("b").attrs["ome"]["multiscales"][0]["datasets"]
    (sequence,) = level["coordinateTransformations"]
    assert (sequence["output"], sequence["transformations"][1]["translation"]) == ("own", [0, 2, 0])
