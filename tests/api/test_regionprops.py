import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st
from skimage.measure import regionprops_table

import dask_zarrops as zo
from tests.support.arrays import assert_same, chunk_shapes, noise, saved
from tests.support.fuzzing import fuzzed
from tests.support.grouping import assert_like_skimage, blobs
from tests.support.stores import watched


@fuzzed(
    st.lists(st.integers(2, 14), min_size=2, max_size=3).map(tuple),
    st.integers(1, 20),
    st.sampled_from(["u2", "f8", "?", None]),
    st.sampled_from([(), (), (3,)]),
    st.data(),
)
def test_random_objects(shape, count, dtype, channels, data):
    def as_source(values):
        chunks = (*data.draw(chunk_shapes(len(shape))), 2)[: values.ndim]
        stored = saved({}, values, chunks, fill_value=values.flat[0])
        flipped = da.from_zarr(saved({}, values.T[::-1], chunks[::-1]))[::-1].T
        return data.draw(
            st.sampled_from([stored, stored, values, da.from_array(values, chunks), flipped])
        )

    labels = blobs(shape, count, count)
    labels[0, 0] = 1
    image = dtype and noise(shape + channels, dtype)
    table = zo.regionprops(as_source(labels), dtype and as_source(image)).compute()
    assert_like_skimage(table, labels, image)


def test_one_pass(small_batches):
    labels, image = blobs((20, 30, 40), 50), noise((20, 30, 40), "u2")
    (a, one), (b, other) = watched(labels, (5, 10, 10)), watched(image, (10, 10, 20))
    assert_like_skimage(zo.regionprops(a, b).compute(), labels, image)
    assert (one.passes, other.passes) == (1, 1)


def test_no_objects_give_empty_columns():
    table = zo.regionprops(np.full((3, 4), -1), np.ones((3, 4))).compute()
    expected = regionprops_table(np.zeros((3, 4), int), properties=("label", "area", "bbox"))
    assert set(expected) < set(table)
    assert not any(column.size for column in table.values())


def test_labels_beyond_int64_stay_as_they_are():
    labels = np.array([[0, 2**64 - 1], [5, 2**64 - 1]], "u8")
    table = zo.regionprops(labels).compute()
    assert_same(table["label"], np.array([5, 2**64 - 1], "u8"))
    assert_same(table["area"], np.array([1.0, 2.0]))


def test_axes_are_lined_up_by_name():
    labels, image = blobs((9, 9), 6), noise((9, 9, 2), "f8")
    a = saved({}, labels, (4, 4), dimension_names=["y", "x"])
    b = saved({}, image.transpose(2, 1, 0), (1, 5, 5), dimension_names=["c", "x", "y"])
    assert_like_skimage(zo.regionprops(a, b).compute(), labels, image)


def ome_image(path, values):
    axes = [{"name": "c", "type": "channel"}, *({"name": n, "type": "space"} for n in "yx")]
    scales = [{"axes": axes, "datasets": [{"path": "0"}]}]
    group = zarr.create_group(path, attributes={"ome": {"version": "0.5", "multiscales": scales}})
    group.create_array("0", data=values, chunks=(1, 4, 4), dimension_names=["c", "y", "x"])
    return path


@pytest.mark.parametrize("channels", [1, 9])
@pytest.mark.parametrize("is_ome", [False, True])
def test_labels_may_keep_an_axis_for_the_channels(tmp_path, channels, is_ome):
    labels, image = blobs((9, 9), 6), noise((9, 9, channels), "f8")
    label_source = ome_image(tmp_path / "labels", labels[None]) if is_ome else labels[None]
    stored = ome_image(tmp_path / "image", image.transpose(2, 0, 1))
    assert_like_skimage(zo.regionprops(label_source, stored).compute(), labels, image)
    if is_ome:
        plain = zo.regionprops(label_source, image.transpose(2, 0, 1))
        assert_like_skimage(plain.compute(), labels, image)
        expected = [image[labels == label].mean(axis=0) for label in np.unique(labels)]
        np.testing.assert_allclose(zo.groupby(stored, label_source).mean().compute().T, expected)


@pytest.mark.parametrize(
    ("labels", "image", "error", "words"),
    [
        (np.ones((2, 2), bool), None, TypeError, "labelled first"),
        (np.ones((2, 2)), None, TypeError, "integers"),
        (np.ones((2, 2), int), np.ones((2, 3)), ValueError, r"\(2, 3\).*\(2, 2\)"),
        (np.ones((2, 2), int), np.ones(2), ValueError, "must be the same"),
        (np.int8(1), None, ValueError, "one axis"),
    ],
)
def test_bad_input(labels, image, error, words):
    with pytest.raises(error, match=words):
        zo.regionprops(labels, image)


def test_masked_intensities_are_left_out():
    image = np.ma.masked_equal([[10, 99, 20, 99]], 99)
    table = zo.regionprops([[1, 1, 1, 2]], image).compute()
    assert table["area"].tolist() == [3, 1]
    for name, value in {"mean": 15, "std": 5, "min": 10, "max": 20}.items():
        assert_same(table[f"intensity_{name}"], np.array([value, np.nan]))


def test_coordinates_that_differ_are_refused():
    labels = xr.DataArray([[1, 2]], {"x": [0, 1]}, ("y", "x"))
    with pytest.raises(ValueError, match="'x' coordinates of labels"):
        zo.regionprops(labels, labels.sortby("x", ascending=False))
