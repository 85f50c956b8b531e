"""Object storage, against real servers on the loopback interface."""

import json
import os
import traceback
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from zarr.core.sync import sync
from zarr.storage import FsspecStore, ObjectStore, WrapperStore

import dask_zarrops as zo
from dask_zarrops.storage.backends import s3 as s3_backend
from dask_zarrops.storage.backends import store as store_backend
from tests.support.arrays import assert_same, noise, saved
from tests.support.servers import KEY, SECRET, delaying_proxy, http_server, s3_server
from tests.support.stores import is_chunk

DATA = noise((40, 40), "u2")
DATA[:20, :20] = 0


@pytest.fixture
def http(tmp_path, monkeypatch):
    monkeypatch.setattr(store_backend, "RETRY_DELAYS_SECONDS", (0.01, 0.01))
    saved(tmp_path / "a", DATA, (5, 5))
    saved(tmp_path / "sharded", DATA, (5, 5), shards=(20, 20))
    with http_server(tmp_path) as server:
        yield server


def total(source, **options):
    values, counts = dask.compute(*zo.value_counts(source, **options))
    return (values * counts).sum(), counts.sum()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a", "sharded/zarr.json"])
def test_reading_over_http(http, name, ranges):
    http.serves_ranges = ranges
    assert total(f"{http.url}/{name}") == (DATA.sum(), DATA.size)
    assert total(f"{http.url}/{name}", region=np.s_[12:27, 3:33]) == (DATA[12:27, 3:33].sum(), 450)


def test_requests_overlap_within_a_bound(http):
    http.delay = 0.05
    with dask.config.set({"scheduler": "sync", "zarrops.memory-in-flight": 8 * 50}):
        total(f"{http.url}/a")
    assert 4 <= http.most_in_flight <= 9


@pytest.mark.parametrize(("fault", "times"), [(429, 2), (503, 2), ("drop", 1)])
def test_passing_faults_are_retried(http, fault, times):
    """While connections are being dropped, a try can fail before the server has counted it."""
    http.fault = lambda key, attempt: fault if is_chunk(key) and attempt <= times else None
    assert total(f"{http.url}/a") == (DATA.sum(), DATA.size)


@pytest.mark.parametrize(
    ("name", "region"), [("a", None), ("sharded", None), ("sharded", np.s_[22:, 22:23])]
)
@pytest.mark.parametrize(("status", "attempts"), [(403, 1), (500, 3)])
def test_a_lasting_fault_is_never_fill(http, name, region, status, attempts):
    http.fault = lambda key, _: status if key.endswith("c/1/1") else None
    with pytest.raises(zo.ChunkError, match=f"c/1/1.*{http.url}/{name}.*{status}"):
        total(f"{http.url}/{name}", region=region)
    assert http.requests[f"{name}/c/1/1"] == attempts


@pytest.mark.parametrize("form", ["password", "query", "header"])
def test_credentials_are_never_shown(http, form):
    url, options = {
        "password": (f"{http.url.replace('//', f'//me:{SECRET}@')}/a", None),
        "query": (f"{http.url}/a?signature={SECRET}", None),
        "header": (f"{http.url}/a", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
    }[form]
    lazy = zo.median(url, storage_options=options)
    assert lazy.compute() == np.median(DATA)
    http.fault = lambda key, _: 403 if is_chunk(key) else None
    with pytest.raises(zo.ChunkError) as caught:
        lazy.compute()
    shown = [
        *map(str, lazy.dask),
        repr(zo.explain(lazy)),
        *traceback.format_exception(caught.value),
    ]
    assert SECRET not in "".join(shown)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with s3_server(tmp_path_factory.mktemp("s3")) as options:
        yield options


def keys_under(path, s3):
    import s3fs

    return s3fs.S3FileSystem(**s3, skip_instance_cache=True).find(f"data/{path}/")


def obstore_at(prefix, s3):
    credentials = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
    options = {"endpoint": s3["endpoint_url"], "client_options": {"allow_http": True}}
    return pytest.importorskip("obstore.store").S3Store(
        "data", prefix=prefix, **options, **credentials
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.xdist_group("s3")
class TestS3:
    @pytest.mark.parametrize("sizes", ["compute", "stage"])
    def test_writing_reading_and_overwriting(self, s3, sizes):
        url, x = f"s3://data/{sizes}", da.from_array(DATA, 8)
        zo.to_zarr(x, url, storage_options=s3, chunks=(5, 5), shards=(20, 20))
        zo.to_zarr(x, f"{url}-neighbour", storage_options=s3)
        assert total(url, storage_options=s3, region=np.s_[3:27]) == (DATA[3:27].sum(), 24 * 40)
        with pytest.raises(FileExistsError):
            zo.to_zarr(x, url, storage_options=s3)
        with pytest.raises(zo.TargetError, match="is a source"):
            zo.to_zarr(
                da.from_zarr(url, storage_options=s3) + 1, url, storage_options=s3, overwrite=True
            )
        zo.to_zarr(x[x[:, 39] > 5], url, storage_options=s3, overwrite=True, sizes=sizes)
        assert_same(zarr.open_array(url, storage_options=s3, mode="r")[:], DATA[DATA[:, 39] > 5])
        assert keys_under(sizes, s3) == [f"data/{sizes}/c/0/{i}" for i in range(5)] + [
            f"data/{sizes}/zarr.json"
        ]
        with zo.enable():
            assert (
                da.from_zarr(f"{url}-neighbour", storage_options=s3).sum().compute() == DATA.sum()
            )

    @pytest.fixture
    def proxy(self, s3, monkeypatch):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        with delaying_proxy(s3["endpoint_url"], 0) as proxy:
            proxy.options = {**s3, "endpoint_url": proxy.url}
            yield proxy

    @pytest.mark.parametrize(
        ("options", "agent"), [({}, "object_store"), ({"requester_pays": True}, "aiobotocore")]
    )
    def test_a_process_has_one_budget_of_requests(self, proxy, options, agent):
        url, options = f"s3://data/budget-{agent}", proxy.options | options
        zo.to_zarr(DATA + 1, url, storage_options=options, chunks=(2, 4))
        x, proxy.delay = da.from_zarr(url, storage_options=options), 0.3
        for threads, least in (2, 64), (32, 32):
            proxy.most_in_flight, proxy.agents = 0, Counter()
            with zo.enable(), dask.config.set(num_workers=threads):
                assert x.sum().compute() == (DATA + 1).sum()
            assert least <= proxy.most_in_flight <= 128 + threads
            assert set(proxy.agents) == {agent}

    def test_s3fs_takes_over_where_obstore_fails_or_would_escape_a_key(self, proxy, monkeypatch):
        url = "s3://data/odd [1] #%20~"
        zo.to_zarr(DATA, url, storage_options=proxy.options, chunks=(20, 20))
        assert_same(zarr.open_array(url, storage_options=proxy.options)[:], DATA)
        assert total(url, storage_options=proxy.options) == (DATA.sum(), DATA.size)
        monkeypatch.setattr(ObjectStore, "get", None)
        zo.to_zarr(DATA, "s3://data/plain", storage_options=proxy.options, chunks=(20, 20))
        assert total("s3://data/plain", storage_options=proxy.options) == (DATA.sum(), DATA.size)

    def test_obstore_is_sent_to_the_region_of_an_amazon_bucket(self):
        async def head_bucket(Bucket):
            return {"ResponseMetadata": {"HTTPHeaders": {"x-amz-bucket-region": "us-west-2"}}}

        meta = SimpleNamespace(endpoint_url="https://s3.amazonaws.com", region_name=None)
        client = SimpleNamespace(meta=meta, head_bucket=head_bucket)
        config = sync(s3_backend._obstore_like(client, "data", None)).store.config
        assert (config["region"], "endpoint" in config) == ("us-west-2", False)

    def test_a_refused_delete_is_an_error(self, tmp_path):
        """Or else the old chunk would show where the new array has only its fill value."""
        s3fs = pytest.importorskip("s3fs")
        pytest.importorskip("moto")
        arn = "arn:aws:s3:::data"
        everything = {"Principal": "*", "Action": "s3:*", "Resource": [arn, f"{arn}/*"]}
        one_chunk = {"Action": "s3:DeleteObject", "Resource": f"{arn}/*/c/0/0"}
        rules = [{"Effect": "Allow", **everything}, {"Effect": "Deny", **everything, **one_chunk}]
        policy = json.dumps({"Version": "2012-10-17", "Statement": rules})
        # SeaweedFS does not apply a policy to the keys of a bulk delete.
        with s3_server(tmp_path, mock=True) as s3:
            s3fs.S3FileSystem(**s3).call_s3("put_bucket_policy", Bucket="data", Policy=policy)
            plain, other = (FsspecStore.from_url(f"s3://data/{name}", s3) for name in "ab")
            for store in (plain, WrapperStore(other)):
                zo.to_zarr(DATA + 1, store, chunks=(20, 20))
                with pytest.raises(zo.WriteError, match="cannot delete 'c/0/0'"):
                    zo.to_zarr(DATA, store, chunks=(20, 20), overwrite=True)

    def test_copying_a_group_there_and_back(self, s3, tmp_path):
        zarr.create_group(tmp_path / "a").create_array("raw/image", data=DATA, chunks=(9, 9))
        zo.copy(tmp_path / "a", "s3://data/group", storage_options=s3, verify=True)
        zo.copy("s3://data/group", tmp_path / "b", storage_options=s3)
        assert_same(zarr.open_group(tmp_path / "b")["raw/image"][:], DATA)

    def test_resuming_and_what_the_record_holds(self, s3):
        import s3fs

        def fragile(values, block_id):
            if block_id == (3, 3) and not s3fs.S3FileSystem(**s3, skip_instance_cache=True).exists(
                "data/mended"
            ):
                raise RuntimeError("boom")
            return values

        x, files = (
            da.from_array(DATA, 8).map_blocks(fragile, meta=DATA[:0]),
            s3fs.S3FileSystem(**s3, skip_instance_cache=True),
        )
        with pytest.raises(RuntimeError, match="boom"):
            zo.to_zarr(x, "s3://data/resumed", storage_options=s3)
        record = files.cat("data/resumed/.zarrops/progress.json").decode()
        assert KEY not in record
        assert SECRET not in record
        files.pipe_file("data/mended", b"1")
        zo.to_zarr(x, "s3://data/resumed", storage_options=s3, resume=True)
        assert total("s3://data/resumed", storage_options=s3) == (DATA.sum(), DATA.size)
        assert not any(".zarrops" in key for key in keys_under("resumed", s3))

    def test_obstore(self, s3):
        store = obstore_at("ob", s3)
        for overwrite in (False, True):
            zo.to_zarr(da.from_array(DATA, 8), store, shards=(16, 16), overwrite=overwrite)
        assert total(zarr.storage.ObjectStore(store), region=np.s_[3:27]) == (
            DATA[3:27].sum(),
            24 * 40,
        )
        assert SECRET not in repr(zo.explain(zo.median(store)))
        assert all(is_chunk(key) or key.endswith("zarr.json") for key in keys_under("ob", s3))

    @pytest.mark.parametrize("client", ["s3fs", "obstore"])
    def test_folder_markers(self, s3, client):
        url = f"s3://data/marked-{client}"
        zo.to_zarr(DATA, url, "a", s3, chunks=(20, 20))
        files = import_module("s3fs").S3FileSystem(**s3, skip_instance_cache=True)
        for marker in ("", "a/", "a/c/", "a/c/1/", "new/", "new/c/"):
            files.call_s3("put_object", Bucket="data", Key=f"marked-{client}/{marker}", Body=b"")
        store = url if client == "s3fs" else obstore_at(f"marked-{client}", s3)
        zo.to_zarr(DATA + 1, store, "a", s3, overwrite=True)
        zo.to_zarr(DATA + 1, store, "new", s3)
        zo.copy(store, copied := zarr.storage.MemoryStore(), storage_options=s3)
        for name in ("a", "new"):
            assert_same(zarr.open_array(copied, path=name)[:], DATA + 1)

    def test_a_cached_listing_never_makes_a_chunk_absent(self, s3):
        import s3fs

        url, elsewhere = "s3://data/listed", s3fs.S3FileSystem(**s3, skip_instance_cache=True)
        zo.to_zarr(np.array([1, 0], "u1"), url, storage_options=s3, chunks=(1,), compressors=None)
        array = zarr.open_array(url, storage_options=s3, mode="r")
        assert sync(array.store.fs._ls("data/listed/c")) == ["data/listed/c/0"]
        elsewhere.pipe_file("data/listed/c/1", b"\x07")
        assert total(array) == (8, 2)
        elsewhere.pipe_file("data/listed/c/1", b"")
        with pytest.raises(zo.ChunkError, match="c/1"):
            total(array)
