"""Object storage: a real S3 server on the loopback interface, behind a proxy that delays each request."""

import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, nullcontext
from functools import partial

import dask.array as da
import icechunk
import numpy as np
import s3fs
import tensorstore
import zarr
from pytest import MonkeyPatch

import dask_zarrops as zo
from benchmarks.harness import ROOT, ratio, row, seconds, table
from benchmarks.volumes import LZ4, stored
from dask_zarrops.metrics import metered
from dask_zarrops.storage import grid
from dask_zarrops.storage.opening import find_array
from tests.support.servers import KEY, SECRET, s3_server

PROXY = """
import sys
from tests.support.servers import delaying_proxy
with delaying_proxy(sys.argv[1], float(sys.argv[2])) as proxy:
    print(proxy.url, flush=True)
    sys.stdin.read()
"""
CHUNKS, BLOCKS = (16, 64, 128), (16, 512, 512)
BY_S3FS = {"default_fill_cache": True}
"""Any option that is not known to be plain keeps obstore out. This one changes nothing else."""


@contextmanager
def delayed(options, delay):
    """The same options, for a proxy in another process."""
    command = [sys.executable, "-c", PROXY, options["endpoint_url"], str(delay)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as proxy:
        yield {**options, "endpoint_url": proxy.stdout.readline().strip()}


def in_tensorstore(options):
    credentials = {"type": "environment"}
    place = {"bucket": "data", "path": "x/", "endpoint": options["endpoint_url"]}
    kvstore = {"driver": "s3", "aws_region": "us-east-1", "aws_credentials": credentials, **place}
    return tensorstore.open({"driver": "zarr3", "kvstore": kvstore}).result()


def in_icechunk(options):
    storage = icechunk.s3_storage(
        bucket="data",
        prefix="repository",
        region="us-east-1",
        endpoint_url=options["endpoint_url"],
        allow_http=True,
        force_path_style=True,
        access_key_id=KEY,
        secret_access_key=SECRET,
    )
    return icechunk.Repository.open_or_create(storage)


def by_dask(job, options, plugin):
    with zo.enable() if plugin else nullcontext():
        return job(da.from_zarr("s3://data/x", storage_options=options, chunks=BLOCKS))


def fetch_only(options):
    """One stream of requests, with the whole budget."""
    array = find_array("s3://data/x", options).stored()
    whole = grid.whole(array.shape)
    with metered() as meter:
        for _ in array.pieces(whole, grid.walk(whole, array.layout.object_shape), meter):
            pass


def _scanned(x):
    return x.max().compute()


def _reads(options, job, in_memory):
    def by_icechunk():
        return in_memory(zarr.open_array(in_icechunk(options).readonly_session("main").store)[:])

    return {
        "stock": partial(by_dask, job, options, False),
        "s3fs": partial(by_dask, job, options | BY_S3FS, True),
        "obstore": partial(by_dask, job, options, True),
        "tensorstore": lambda: in_memory(in_tensorstore(options).read().result()),
        "Icechunk": by_icechunk,
    }


def _writes(options, values):
    """tensorstore is left out, since it never finishes creating an array on this server."""
    blocks = da.from_array(values, BLOCKS, name=False)

    def written(write, options):
        write(
            blocks,
            f"s3://data/{uuid.uuid4().hex}",
            storage_options=options,
            chunks=CHUNKS,
            compressors=LZ4,
        )
        return True

    def by_icechunk():
        session = in_icechunk(options).writable_session("main")
        zarr.open_array(session.store, mode="r+")[:] = values
        return True

    return {
        "stock": partial(written, da.to_zarr, options),
        "s3fs": partial(written, zo.to_zarr, options | BY_S3FS),
        "obstore": partial(written, zo.to_zarr, options),
        "Icechunk": by_icechunk,
    }


def run(bench):
    values = zarr.open_array(stored(bench, "lz4"))[: bench.shape[0] // 8]
    local = bench.fresh("out.zarr")
    zo.to_zarr(values, local, chunks=CHUNKS, compressors=LZ4)
    with (
        tempfile.TemporaryDirectory() as folder,
        s3_server(folder) as direct,
        MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)  # tensorstore takes them no other way.
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.delenv("AWS_CA_BUNDLE", raising=False)  # It would keep obstore out.
        s3fs.S3FileSystem(**direct).put(local, "data/x", recursive=True)
        session = in_icechunk(direct).writable_session("main")
        zo.copy(local, session.store)
        session.commit("the volume")
        _compare(bench, direct, values, local)


def _compare(bench, direct, values, local):
    peers = "s3fs", "tensorstore", "Icechunk", "stock"
    table("On S3", "job", "delay", "ours, by obstore", *(f"over {name}" for name in peers))
    overlaps = []
    for delay in [0.001] if bench.small else [0.03, 0.1]:
        with delayed(direct, delay) as options:
            jobs = {
                "a scan": _reads(options, _scanned, np.max),
                "reading blocks": _reads(options, lambda x: x.compute(), np.asarray),
                "writing": _writes(options, values),
            }
            for title, contenders in jobs.items():
                took = bench.race(contenders, turns=3, patience=2)
                gains = (
                    ratio(took[name] / took["obstore"]) if name in took else "" for name in peers
                )
                row(title, f"{1000 * delay:.0f} ms", seconds(took["obstore"]), *gains)
            contenders = {
                "whole": lambda options=options: zo.max(
                    "s3://data/x", storage_options=options
                ).compute(),
                "floor of fetching": partial(fetch_only, options),
                "floor of decoding": lambda: zo.max(local).compute(),
            }
            overlaps.append((delay, *bench.race(contenders).values()))
    table("Fetching beside decoding", "delay", "fetching", "decoding", "a scan, over the longer")
    for delay, whole, *parts in overlaps:
        row(f"{1000 * delay:.0f} ms", *map(seconds, parts), ratio(whole / max(parts)))
