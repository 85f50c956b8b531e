"""Servers on the loopback interface, started and stopped by the tests and the benchmarks."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

HOST = "127.0.0.1"
KEY, SECRET = "dummy-key-id", "dummy-secret-value"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


class _Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, key = self.server, self.path.partition("?")[0].lstrip("/")
        with server.lock:
            server.requests[key] += 1
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(server.delay)
        with server.lock:
            server.in_flight -= 1
        fault, file = server.fault(key, server.requests[key]), server.folder / key
        status = fault if isinstance(fault, int) else 200 if file.is_file() else 404
        body = file.read_bytes() if status == 200 else b""
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if span and status == 200 and server.serves_ranges:
            status, body = (
                206,
                body[int(span[1]) : int(span[2]) + 1] if span[1] else body[-int(span[2]) :],
            )
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.close_connection = fault == "drop"
        self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    def log_message(self, *_):
        pass


@contextmanager
def http_server(folder, delay=0.0):
    """``server.fault(key, attempt)`` may give a status to answer with, or "drop" to hang up midway."""
    kind = type(
        "Server",
        (ThreadingHTTPServer,),
        {"request_queue_size": 256, "handle_error": lambda *_: None},
    )
    with kind((HOST, 0), _Files) as server:
        server.folder, server.delay, server.serves_ranges = Path(folder), delay, True
        server.fault, server.lock = lambda key, attempt: None, threading.Lock()
        server.requests, server.in_flight, server.most_in_flight = Counter(), 0, 0
        server.url = f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def delaying_proxy(url, delay):
    """Passes requests on to a server after a delay. It has their ``most_in_flight`` and ``agents``."""
    proxy = SimpleNamespace(delay=delay, in_flight=0, most_in_flight=0, agents=Counter())
    port, loop = urllib.parse.urlsplit(url).port, asyncio.new_event_loop()

    async def relay(reader, writer, is_request):
        with suppress(OSError), closing(writer):
            while data := await reader.read(1 << 20):
                if is_request and re.match(rb"(GET|PUT|HEAD|POST|DELETE) /", data):
                    agent = re.search(rb"(?i)user-agent: ([a-z_]*)", data)
                    proxy.agents[agent and agent[1].decode().lower()] += 1
                    proxy.in_flight += 1
                    proxy.most_in_flight = max(proxy.most_in_flight, proxy.in_flight)
                    await asyncio.sleep(proxy.delay)
                    proxy.in_flight -= 1
                writer.write(data)
                await writer.drain()

    async def connected(client_reader, client_writer):
        reader, writer = await asyncio.open_connection(HOST, port, limit=1 << 20)
        await asyncio.gather(
            relay(client_reader, writer, True), relay(reader, client_writer, False)
        )

    server = loop.run_until_complete(
        asyncio.start_server(connected, HOST, 0, backlog=1024, limit=1 << 20)
    )
    proxy.url = f"http://{HOST}:{server.sockets[0].getsockname()[1]}"
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield proxy
    finally:
        loop.call_soon_threadsafe(server.close)


@contextmanager
def s3_server(folder, mock=False):
    """SeaweedFS if ``weed`` is on the path, or else moto. Gives s3fs options; the bucket is ``data``.

    Another process may take one of its ports in the seconds before it binds them, so it has three tries.
    """
    for _ in range(3):
        own = Path(tempfile.mkdtemp(dir=folder))
        process, options = _started_s3(own, mock)
        try:
            if _wait_for_bucket(process, options):
                yield options
                return
        finally:
            process.kill()
            process.wait()
    raise RuntimeError(f"the S3 server exited:\n{(own / 'server.log').read_text()[-2000:]}")


def _started_s3(folder, mock):
    port, *others = free_ports(8)
    if shutil.which("weed") and not mock:
        names = "s3.port.grpc master.port master.port.grpc volume.port volume.port.grpc filer.port filer.port.grpc"
        command = [
            "weed",
            "server",
            "-s3",
            f"-dir={folder}",
            f"-ip={HOST}",
            f"-ip.bind={HOST}",
            f"-s3.port={port}",
        ]
        command += [f"-{name}={number}" for name, number in zip(names.split(), others)]
        command += [
            "-s3.port.iceberg=0",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=2048",
            "-volume.max=20",
        ]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
    environment = {**os.environ, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    options = {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://{HOST}:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    with open(Path(folder, "server.log"), "w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=folder)
    return process, options


def _wait_for_bucket(process, options):
    """False if the server exits first."""
    import s3fs
    from botocore.exceptions import BotoCoreError

    deadline = time.monotonic() + 90
    while process.poll() is None:
        if time.monotonic() > deadline:
            raise TimeoutError("the S3 server did not start; see its server.log")
        with suppress(OSError, BotoCoreError):
            socket.create_connection(
                (HOST, urllib.parse.urlsplit(options["endpoint_url"]).port), 1
            ).close()
            files = s3fs.S3FileSystem(**options, skip_instance_cache=True)
            if not files.exists("data"):
                files.call_s3("create_bucket", Bucket="data")
            _wait_for_quick_writes(files)
            return True
        time.sleep(0.3)
    return False


def _wait_for_quick_writes(files):
    """SeaweedFS holds its first writes for up to 20 s. s3fs sends a request again after 15 s, and the
    first one still lands, on top of whatever a test has done to that key since."""
    quick = 0
    while quick < 5:
        started = time.monotonic()
        files.pipe_file(f"data/ready/{started}", bytes(1000))
        quick = quick + 1 if time.monotonic() - started < 2 else 0
        time.sleep(0.2)


@contextmanager
def cluster(folder, workers=2, memory_limit="1GiB", dashboard=False):
    """A client of a scheduler and single-threaded workers, each in a process of its own."""
    from distributed import Client

    port, dashboard_port = free_ports(2)
    address, command = f"tcp://{HOST}:{port}", [sys.executable, "-m", "dask"]
    scheduler = [
        "scheduler",
        "--host",
        HOST,
        "--port",
        str(port),
        "--dashboard-address",
        f"{HOST}:{dashboard_port}",
    ]
    worker = [
        "worker",
        address,
        "--host",
        HOST,
        "--nthreads",
        "1",
        "--nworkers",
        str(workers),
        "--no-dashboard",
    ]
    worker += [
        "--dashboard-address",
        f"{HOST}:0",
        "--memory-limit",
        memory_limit,
        "--local-directory",
        str(folder),
    ]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with ExitStack() as stack:
        log = stack.enter_context(open(Path(folder, "cluster.log"), "w"))
        for arguments in (scheduler + ["--no-dashboard"] * (not dashboard), worker):
            process = subprocess.Popen(
                command + arguments,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, 9)
        client = stack.enter_context(Client(address, timeout=90, set_as_default=False))
        client.wait_for_workers(workers, timeout=90)
        client.log_file, client.dashboard_url = Path(log.name), f"http://{HOST}:{dashboard_port}"
        yield client
