import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr

import dask_zarrops as zo
from dask_zarrops.cli.examples import make_examples
from tests.support.arrays import assert_same

KEEP = np.random.default_rng(0).random(2000) < 0.4
CHANGES = [
    {"where": {"variants": KEEP}},
    {"where": {"variants": KEEP}, "chunks": {"samples": 7}, "zarr_format": 3},
    {"chunks": {"variants": 300}},
    {
        "chunks": {"variants": 100, "samples": 10},
        "shards": {"variants": 100, "samples": 10},
        "zarr_format": 3,
    },
]


@pytest.fixture
def calls():
    """Two contigs, and deletions that reach past the next variant."""
    make_examples(".", ["calls.vcz"])
    group = zarr.open_group("calls.vcz")
    group["variant_contig"][1111:] = 1
    group["variant_length"][::7] = 120
    group["contig_id"].append(["chr2"])
    return group


def index_of(group):
    contig, position, length = (group[f"variant_{n}"][:] for n in ("contig", "position", "length"))
    chunk, rows = np.arange(contig.size) // group["call_genotype"].chunks[0], []
    for pair in sorted({*zip(chunk, contig)}):
        in_row = (chunk == pair[0]) & (contig == pair[1])
        rows.append(
            [*pair, *position[in_row][[0, -1]], (position + length - 1)[in_row].max(), in_row.sum()]
        )
    return np.array(rows, np.int32).reshape(-1, 6)


@pytest.mark.parametrize("changes", [*CHANGES, {"where": {"variants": np.zeros(2000, bool)}}])
def test_the_index_is_rebuilt(calls, changes):
    zo.copy(calls, "b", verify=True, **changes)
    assert_same(zarr.open("b/region_index")[:], index_of(zarr.open("b")))


@pytest.mark.slow
@pytest.mark.parametrize("changes", CHANGES)
def test_vcztools_finds_every_variant_of_a_region(calls, changes):
    pytest.importorskip("vcztools")
    zo.copy(calls, "b", **changes)
    copied = zarr.open_group("b")
    query = ["view", "--no-header", "--regions", "chr2:60000-90000", "b"]
    output = subprocess.check_output([sys.executable, "-m", "vcztools", *query], text=True)
    contig, position, length = (copied[f"variant_{n}"][:] for n in ("contig", "position", "length"))
    expected = position[(contig == 1) & (position + length > 60000) & (position <= 90000)]
    assert [int(line.split("\t")[1]) for line in output.splitlines()] == expected.tolist() != []


def test_an_index_counts_the_chunks_of_the_calls(corpus):
    source = zarr.open_group(corpus / "vcztools/chr22.vcz", mode="r")
    assert source["variant_position"].chunks != source["call_genotype"].chunks[:1]
    zo.copy(source, "b", where={"variants": np.ones(100, bool)})
    assert_same(zarr.open("b/region_index")[:], source["region_index"][:])


@pytest.mark.parametrize(
    "changes",
    [
        {"chunks": (300, 100, 2)},
        {"chunks": "auto"},
        {"chunks": {"samples": 10}, "shards": {"samples": 50}, "zarr_format": 3},
        {"shards": {"variants": 500}, "zarr_format": 3},
    ],
)
def test_lengths_that_vcztools_misreads_are_reported(calls, changes):
    with pytest.warns(zo.NotCarriedWarning, match="one chunk length along variants"):
        zo.copy(calls, "b", **changes)
    zo.copy("b", "c")


def test_an_index_that_cannot_be_rebuilt_is_reported(calls):
    shutil.rmtree("calls.vcz/variant_length")
    with pytest.warns(zo.NotCarriedWarning, match="without variant_length"):
        zo.copy(calls, "c", where={"variants": KEEP})
    assert "region_index" not in zarr.open("c")
