"""Quicker ways to the objects of a store that was opened through s3fs.

s3fs keeps ten connections, and takes about a millisecond of Python for each request. So its options are
given to another s3fs with more connections. Where they are all plain, obstore is given the endpoint and
the credentials that s3fs has worked out, and s3fs repeats any request that obstore fails at.
"""

import asyncio
import logging
import os
import re
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, Store
from zarr.storage import FsspecStore, ObjectStore
from zarr.storage._fsspec import ALLOWED_EXCEPTIONS

from dask_zarrops.config import limits_in_flight

logger = logging.getLogger("dask_zarrops")

_PLAIN_OPTIONS = {
    *("anon", "key", "secret", "token", "profile", "endpoint_url", "use_ssl", "client_kwargs"),
    *("region_name", "aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    *("asynchronous", "skip_instance_cache", "use_listings_cache"),
}
_PLAIN_VARIABLES = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?(REGION|PROFILE)|ENDPOINT_URL"
    r"|(CONFIG|SHARED_CREDENTIALS|WEB_IDENTITY_TOKEN)_FILE|ROLE_.*|EC2_.*|CONTAINER_.*|STS_.*|PAGER)"
)
"""obstore reads the environment too, and may take other variables otherwise than botocore does."""
_PLAIN_KEY = re.compile(r"[\w=-]+(/\.?[\w=-][\w.=-]*)+", re.ASCII)
"""A bucket and a key that obstore does not escape or refuse."""
_AMAZON = re.compile(r"https://s3(\.[a-z]+(-[a-z]+)+-\d)?\.amazonaws\.com")
_TIMEOUT = "300s"


class S3Client:
    """Gets and puts objects by their full paths. It is used only on zarr's event loop."""

    def __init__(self, files: Any, connections: int) -> None:
        options = dict(files.storage_options)
        config = {"max_pool_connections": connections, **(options.get("config_kwargs") or {})}
        self._files = type(files)(**{**options, "asynchronous": True, "config_kwargs": config})
        self._s3fs = FsspecStore(self._files, path="")
        self._may_use_obstore = _is_plain(options) and find_spec("obstore") is not None
        self._has_used_obstore = False
        self._obstores: dict[str, tuple[object, asyncio.Task[Any]]] = {}
        """For each bucket, the credentials and the store that was made with them."""

    async def get(
        self, path: str, prototype: BufferPrototype, span: ByteRequest | None
    ) -> Buffer | None:
        # Without a range, s3fs first finds the size, by a second request or from a stale listing.
        return await self._either(
            "get", path, (prototype, span), (prototype, span or OffsetByteRequest(0))
        )

    async def set(self, path: str, value: Buffer) -> None:
        await self._either("set", path, (value,), (value,))

    async def _either(
        self, method: str, path: str, for_obstore: tuple[Any, ...], for_s3fs: tuple[Any, ...]
    ) -> Any:
        is_tried = self._may_use_obstore and _PLAIN_KEY.fullmatch(path)
        if is_tried:
            bucket, _, key = path.partition("/")
            try:
                answer = await getattr(await self._obstore_for(bucket), method)(key, *for_obstore)
                self._has_used_obstore = True
                return answer
            except Exception as error:
                logger.debug("obstore failed with %s, so s3fs tries", type(error).__name__)
        answer = await getattr(self._s3fs, method)(path, *for_s3fs)
        if is_tried and not self._has_used_obstore:
            self._may_use_obstore = False
        return answer

    async def _obstore_for(self, bucket: str) -> Store:
        """Return a bucket's obstore store, which is made again when botocore renews the credentials."""
        client = await self._files.set_session()
        keys = (
            None if self._files.anon else await client._get_credentials().get_frozen_credentials()
        )
        if bucket not in self._obstores or self._obstores[bucket][0] != keys:
            self._obstores[bucket] = keys, asyncio.create_task(_obstore_like(client, bucket, keys))
        return await asyncio.shield(self._obstores[bucket][1])


async def _obstore_like(client: Any, bucket: str, keys: Any) -> Store:
    endpoint, options = client.meta.endpoint_url, {"region": client.meta.region_name or "us-east-1"}
    if _AMAZON.fullmatch(endpoint):  # obstore does not follow a redirect to the bucket's region.
        try:
            answer = await client.head_bucket(Bucket=bucket)
        except client.exceptions.ClientError as refusal:
            answer = refusal.response
        options["region"] = answer["ResponseMetadata"]["HTTPHeaders"]["x-amz-bucket-region"]
    else:
        options["endpoint"] = endpoint
    if keys:
        options |= {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
        options |= {"session_token": keys.token} if keys.token else {}
    store = import_module("obstore.store").S3Store(
        bucket,
        skip_signature=not keys,
        client_options={"allow_http": endpoint.startswith("http:"), "timeout": _TIMEOUT},
        retry_config={"max_retries": 0},
        **options,
    )
    return ObjectStore(store)


def _is_plain(options: dict[str, Any]) -> bool:
    names = {
        name
        for name, value in {**options, **(options.get("client_kwargs") or {})}.items()
        if value is not None
    }
    variables = (name for name in os.environ if name.startswith("AWS_"))
    return names <= _PLAIN_OPTIONS and all(map(_PLAIN_VARIABLES.fullmatch, variables))


def client_for(store: Store) -> S3Client | None:
    """Return this process's client, if the store is s3fs's with nothing around it."""
    if type(store) is not FsspecStore or type(store.fs).__module__ != "s3fs.core":
        return None
    if store.fs.storage_args or store.allowed_exceptions != ALLOWED_EXCEPTIONS:
        return None
    return _client(store.fs, limits_in_flight()[0], os.getpid())


@lru_cache(maxsize=16)
def _client(files: Any, connections: int, process: int) -> S3Client:
    return S3Client(files, connections)
