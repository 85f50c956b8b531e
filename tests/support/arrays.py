"""Seeded data, and Hypothesis strategies for stored arrays."""

import numcodecs
import numpy as np
import zarr
from hypothesis import strategies as st
from zarr import codecs

REAL_DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
WIDE_DTYPES = ["u4", "i4", "u8", "i8", "f4", "f8"]

LAYOUTS = {
    "raw": {"compressors": None},
    "zstd": {},
    "blosc": {"compressors": codecs.BloscCodec(cname="lz4")},
    "gzip": {"compressors": codecs.GzipCodec(level=1)},
    "crc32c": {"compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()]},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "dotted": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "two compressors": {"compressors": [codecs.GzipCodec(), codecs.BloscCodec()]},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 fortran": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zlib()},
    "v2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "v2 bz2": {"zarr_format": 2, "compressors": numcodecs.BZ2()},
    "transposed": None,
    "sharded": None,
    "index first": None,
    "nested shards": None,
    "compressed shards": None,
}


def layout_arguments(name, chunks):
    doubled = tuple(2 * n for n in chunks)
    inner = codecs.ShardingCodec(chunk_shape=chunks)
    special = {
        "transposed": {
            "filters": [codecs.TransposeCodec(order=np.roll(range(len(chunks)), 1).tolist())]
        },
        "sharded": {"shards": doubled, "compressors": codecs.BloscCodec()},
        "index first": {"shards": {"shape": doubled, "index_location": "start"}},
        "nested shards": {
            "chunks": doubled,
            "shards": tuple(2 * n for n in doubled),
            "serializer": inner,
            "compressors": None,
        },
        "compressed shards": {"chunks": doubled, "serializer": inner},
    }
    return {"chunks": chunks, **special.get(name, LAYOUTS[name] or {})}


def noise(shape, dtype, seed=0, wild=False):
    """Small values with many ties; with ``wild``, also the dtype's extremes, NaN and infinities."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.3)
    values = np.asarray(random.gamma(2, 9, shape) - (20 if dtype.kind != "u" else 0)).clip(
        -100, 100
    )
    if dtype.kind == "f":
        values = np.where(random.random(shape) < 0.5, values.round(), values)
    values = np.asarray(values).astype(dtype)
    if wild:
        if dtype.kind == "f":
            info = np.finfo(dtype)
            odd = [
                np.nan,
                np.inf,
                -np.inf,
                -0.0,
                info.max,
                info.min,
                info.smallest_subnormal,
                -info.smallest_subnormal,
            ]
        else:
            info = np.iinfo(dtype)
            odd = [info.min, info.max, info.max - 1, info.max // 2 + 1, info.max // 1024 + 2]
        odd = np.array(odd, dtype)[random.random(len(odd)) < 0.6]
        if odd.size:
            values = np.where(random.random(shape) < 0.1, random.choice(odd, shape), values).astype(
                dtype
            )
    return values


def saved(place, data, chunks, layout="zstd", **options):
    options = {**layout_arguments(layout, chunks), **options}
    array = zarr.create_array(place, shape=data.shape, dtype=data.dtype, **options)
    array[...] = data
    return array


def chunk_shapes(ndim):
    return st.tuples(*[st.sampled_from([2, 3, 4, 5, 1, 9])] * ndim)


@st.composite
def stored_arrays(draw, dtypes=REAL_DTYPES, layouts=tuple(LAYOUTS), wild=None, min_dims=1):
    """Values, and a zarr array of them in memory with some chunks absent."""
    shape = tuple(draw(st.lists(st.integers(1, 9), min_size=min_dims, max_size=3)))
    chunks = draw(chunk_shapes(len(shape)))
    wild = draw(st.booleans()) if wild is None else wild
    data = noise(shape, draw(st.sampled_from(dtypes)), draw(st.integers(0, 999)), wild)
    fill = data.dtype.type(
        draw(st.sampled_from([0, 1, 7, *[np.nan] * (wild and data.dtype.kind == "f")]))
    )
    data[draw(regions(shape, steps=(1,)))] = fill
    array = saved({}, data, chunks, draw(st.sampled_from(layouts)), fill_value=fill)
    return array[...].astype(data.dtype), array


@st.composite
def regions(draw, shape, steps=(1, 1, 1, 2, 3, 7, -1, -2), integers=False):
    def entry(length):
        if integers and length and draw(st.integers(0, 5)) == 0:
            return draw(st.integers(-length, length - 1))
        start, stop = sorted(draw(st.tuples(*[st.integers(0, length)] * 2)))
        step = draw(st.sampled_from(steps))
        if start == stop and draw(st.integers(0, 9)):
            return slice(None, None, step)
        return slice(start, stop, step) if step > 0 else slice(stop, start, step)

    return tuple(map(entry, shape))


def assert_same(found, expected):
    """Equal values, shape and dtype."""
    np.testing.assert_array_equal(found, expected, strict=True)


def assert_same_bits(found, expected):
    assert found.shape == expected.shape
    assert found.astype(expected.dtype).tobytes() == expected.tobytes()
