import subprocess
import sys

import dask_zarrops as zo
from benchmarks.harness import ROOT, ratio, row, seconds, table
from benchmarks.histogram import stock
from benchmarks.volumes import stored

SERVE = """
import sys
from tests.support.servers import http_server
with http_server(sys.argv[1], delay=0.03) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""


def run(bench):
    table("Over HTTP with 30 ms added to each request", "workload", "time", "over stock")
    stored(bench, "lz4")
    command = [sys.executable, "-c", SERVE, bench.folder]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        url = f"{server.stdout.readline().strip()}/lz4.zarr"
        took = bench.race(
            {
                "stock": lambda: stock(url),
                "ours": lambda: zo.histogram(url, 255, (0, 65535))[0].compute(),
            }
        )
    row(
        "histogram, uint16, Blosc-LZ4",
        seconds(took["ours"]),
        ratio(took["stock"] / took["ours"], 6),
    )
