import csv
import json
import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

from dask_zarrops.cli import main
from tests.support.arrays import assert_same, noise, saved
from tests.support.grouping import assert_like_skimage, blobs
from tests.support.servers import cluster, http_server
from tests.support.stores import assert_plain_zarr

DATA = noise((2, 20, 30), "u2")
NAMES = ["=SUM(A1)", "[bold]$x^$\x1b[31m"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    axes = [{"name": "c", "type": "channel"}, {"name": "y"}, {"name": "x"}]
    ome = {
        "multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}],
        "omero": {"channels": [{"label": n} for n in NAMES]},
    }
    zarr.create_group(tmp_path / "image", attributes={"ome": ome})
    saved(tmp_path / "image/0", DATA, (1, 8, 8), dimension_names=["c", "y", "x"])


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_a_histogram_as_json_with_values_outside_reported():
    result = run(
        "histogram image/0 --bins 4 --range 0 20 --region 1,2:,::2 --ignore 9 --json --explain --profile"
    )
    printed, values = json.loads(result.stdout), DATA[1, 2:, ::2]
    assert printed["counts"] == np.histogram(values[values != 9], 4, (0, 20))[0].tolist()
    assert printed["outside"] == (values > 20).sum()
    assert all(word in result.stderr for word in ("fused", "decode", "outside"))


def test_a_summary_as_json_by_axis():
    printed = json.loads(run("summarize image/0 --axis y,x -q 0.5 --json").stdout)
    assert (printed["version"], printed["max"]) == (1, DATA.max(axis=(1, 2)).tolist())
    assert printed["quantiles"] == [np.median(DATA, axis=(1, 2)).tolist()]


@pytest.mark.parametrize("command", ["histogram", "summarize"])
def test_channel_names_stay_text_everywhere(command, tmp_path):
    result = run(f"{command} image --bins 5 --output out.csv --plot out.png")
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("window", "█", "[bold]$x^$\\x1b[31m"))
    with open("out.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert rows[0][-2:] == ["'=SUM(A1)", "[bold]$x^$\\x1b[31m"]
    assert command == "summarize" or sum(int(row[-1]) for row in rows[1:]) == 600
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_output_to_zarr_and_explain_alone():
    assert run("histogram image/0 --bins 0,5,100 --output h.zarr").exit_code == 0
    assert_same(zarr.open_array("h.zarr")[:], np.histogram(DATA, [0, 5, 100])[0])
    assert zarr.open_array("h.zarr").attrs["edges"] == [0, 5, 100]
    assert "--overwrite" in run("histogram image/0 --output h.zarr").stderr
    assert run("summarize image --output h.zarr --overwrite").exit_code == 0
    plan = run("histogram image/0 --explain").stdout
    assert "24 chunks" in plan
    assert "mean" not in plan


@pytest.mark.filterwarnings("always")
def test_a_warning_of_zarr_is_shown_once_for_many_arrays():
    group = zarr.create_group("texts", zarr_format=2)
    for length in (1, 2, 3):
        group.create_array(f"s{length}", data=np.array([b"a" * length]))
    result = run("copy texts b --zarr-format 3")
    assert (result.exit_code, result.stderr.count("Warning:")) == (0, 1)


@pytest.mark.parametrize("name", ["zlib", "lz4", "blosc"])
def test_a_compressor_of_numcodecs_is_carried_to_format_2(name):
    codec = {"name": f"numcodecs.{name}", "configuration": {}}
    zarr.create_array("a", data=DATA, compressors=[codec])
    assert "not carried" not in run("copy a b --zarr-format 2 --verify").stderr
    assert zarr.open_array("b").compressors[0].codec_id == name
    assert_same(zarr.open_array("b")[:], DATA)


def test_copy():
    np.save("keep.npy", np.arange(20) < 5)
    assert (
        "verified"
        in run("copy image b --chunks 2,5,10 --where y=keep.npy --zarr-format 2 --verify").stdout
    )
    assert zarr.open_array("b/0").chunks == (2, 5, 10)
    assert_same(zarr.open_array("b/0")[:], DATA[:, :5])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("histogram typo.nc", "no file or folder"),
        ("histogram image/1", "image holds 0"),
        ("histogram image 0", "goes in the path"),
        ("histogram *.nc", "only copy takes a pattern"),
        ("copy image image/0 b", "only netCDF files are combined"),
        ("histogram image --bins many", "not a number"),
        ("histogram image --bins 0", "positive"),
        ("histogram image --range 5 1", "range"),
        ("histogram image --region a:b", "region such as"),
        ("histogram image --axis t", "named 't'"),
        ("histogram image --plot out.xyz", "png"),
        ("histogram image --output missing/out.csv", "cannot write"),
        ("histogram image --output image --overwrite", "replace the source"),
        ("histogram image --frobnicate", "frobnicate"),
        ("summarize image -q 50", "[0, 1]"),
        ("copy image image", "--overwrite"),
        ("copy image b --chunks 5", "dimensions"),
        ("copy image b --chunks y=1,2", "time=-1"),
        ("copy image b --where y>3", "--where takes"),
        ("copy image b --where y=quality>3", "--where takes"),
        ("copy image b --where y=image/0", "uint16 of shape"),
        ("copy image", "Missing argument"),
    ],
)
def test_an_error_is_one_line(line, cause):
    result = run(line)
    assert result.exit_code != 0
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert cause in result.stderr
    assert os.listdir() == ["image"]


@pytest.mark.slow
def test_the_demo_and_the_dask_entry_point():
    assert "same counts" in run("demo --size 4").stdout
    shown = subprocess.run(
        [sys.executable, "-m", "dask", "zarrops", "--help"], capture_output=True, text=True
    ).stdout
    assert all(name in shown for name in ("copy", "demo", "histogram", "summarize"))


@pytest.mark.slow
def test_on_a_cluster(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster"), workers=1) as client:
        printed = json.loads(
            run(f"summarize image/0 --json --scheduler {client.scheduler.address}").stdout
        )
        assert printed["count"] == DATA.size
        assert client.run_on_scheduler(
            lambda dask_scheduler: "zarr-summary" in dask_scheduler.task_prefixes
        )


@pytest.mark.slow
def test_a_progress_bar_then_ctrl_c_then_resume(tmp_path):
    data = noise((300, 50), "u2")
    saved(tmp_path / "long", data, (1, 50))
    screen, terminal = pty.openpty()
    with http_server(tmp_path, delay=0.1) as server:
        command = [sys.executable, "-m", "dask_zarrops", "copy", f"{server.url}/long", "b"]
        environment = {
            **os.environ,
            "DASK_ZARROPS__BATCH_SIZE": "64 KiB",
            "DASK_NUM_WORKERS": "2",
            "TERM": "xterm",
        }
        process = subprocess.Popen(command, stderr=terminal, env=environment)
        os.close(terminal)  # So that reading fails, and does not hang, once the process has ended.
        shown, deadline = b"", time.monotonic() + 60
        while b"B/s" not in shown:
            assert time.monotonic() < deadline
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        while b"--resume" not in shown:
            shown += os.read(screen, 4096)
        assert process.wait(10) == 130
        assert b"Traceback" not in shown
        server.delay = 0
        subprocess.run([*command, "--resume"], env=environment, check=True)
    assert_same(zarr.open_array("b")[:], data)
    assert_plain_zarr(tmp_path / "b")


def test_labels_as_csv_and_json_with_a_column_for_each_channel():
    labels = blobs(DATA.shape[1:], 9)
    saved("labels", labels, (7, 7))
    printed = run("labels labels image").stdout
    assert "Saved" in run("labels labels image --output out.csv").stdout
    assert run("labels labels image --output out.json").exit_code == 0
    with open("out.csv") as table, open("out.json") as document:
        assert table.read() == printed
        columns = json.load(document)
    assert columns == json.loads(run("labels labels image --json").stdout)
    assert columns.pop("version") == 1
    measures = {name: np.array(column) for name, column in columns.items()}
    assert_like_skimage(measures, labels, np.moveaxis(DATA, 0, -1))
    header, *rows = csv.reader(printed.splitlines())
    assert header == list(columns)
    assert_same(np.array(rows, float).T, np.array([*measures.values()]))


def test_labels_with_nan_and_bad_input():
    saved("labels", np.array([[1, 2]]), (1, 1))
    saved("values", np.array([[np.nan, 2]]), (1, 1))
    assert json.loads(run("labels labels values --json").stdout)["intensity_mean"] == [None, 2]
    for line, words in {
        "values": "integers",
        "labels --output a.txt": ".csv or .json",
        "labels image": "shape",
    }.items():
        result = run(f"labels {line}")
        assert result.exit_code
        assert words in result.stderr


def test_integers_are_drawn_without_empty_rows():
    saved("genotypes", np.int8([-1, 0, 0, 1, 2, 2, 2]), (4,))
    rows = run("histogram genotypes").stdout.split("\n\n")[-1].splitlines()
    assert [row.split()[:2] for row in rows] == [
        ["value", "count"], ["-1", "1"], ["0", "2"], ["1", "1"], ["2", "3"]
    ]  # fmt: skip
    saved("ramp", np.arange(1000, dtype="u2"), (300,))
    for row in run("summarize ramp").stdout.split("\n\n")[-1].splitlines()[1:]:
        first, last, count = map(int, row.split()[:3])
        assert count == last - first + 1


def test_packed_values_and_sizes_by_name():
    zarr.open_array("image/0").attrs["scale_factor"] = 0.5
    for flag, scale in [("", 0.5), ("--decode", 0.5), ("--raw", 1)]:
        result = run(f"summarize image/0 --json {flag}")
        assert (json.loads(result.stdout)["max"], result.stderr) == (DATA.max() * scale, "")
    assert run("copy image b --chunks y=-1,x=5 --shards x=10").exit_code == 0
    assert (zarr.open_array("b/0").chunks, zarr.open_array("b/0").shards) == (
        (1, 20, 5),
        (1, 20, 10),
    )


def test_packed_values_without_xarray_name_both_ways_out(monkeypatch):
    zarr.open_array("image/0").attrs["scale_factor"] = 0.5
    monkeypatch.setitem(sys.modules, "xarray", None)
    assert "install the netcdf extra, or pass --raw" in run("summarize image/0").stderr
    assert json.loads(run("summarize image/0 --json --raw").stdout)["max"] == DATA.max()


def test_examples_leave_what_is_there(monkeypatch):
    os.mkdir("volume.zarr")
    monkeypatch.setitem(sys.modules, "xarray", None)
    shown = run("examples").stdout
    assert (os.listdir("volume.zarr"), shown.count("netcdf extra")) == ([], 2)
    assert zarr.open_array("labels.zarr")[:].max() == 30


@pytest.mark.slow
def test_ctrl_c_on_a_cluster(tmp_path, tmp_path_factory):
    saved(tmp_path / "long", noise((3000, 50), "u2"), (1, 50))
    with (
        cluster(tmp_path_factory.mktemp("cluster"), workers=1) as client,
        http_server(tmp_path, delay=0.3) as server,
    ):
        for words in (
            ["summarize", f"{server.url}/long"],
            ["copy", f"{server.url}/long", str(tmp_path / "b")],
        ):
            while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
                time.sleep(0.05)
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "dask_zarrops",
                    *words,
                    "--scheduler",
                    client.scheduler.address,
                ],
                stderr=subprocess.PIPE,
                text=True,
            )
            while not any(client.processing().values()):
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=60)[1]
            assert (process.returncode, said.count("\n"), said[:8]) == (130, 1, "Stopped."), said
