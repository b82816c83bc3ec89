"""`nk.profile`: what its file holds, who it blames, and how it ends when things go wrong."""

import collections
import json
import os
import sys
import threading
import time

import gpu
import numpy as np
import pytest
from launch import ROOT, script

import nkern as nk
from nkern import S, comm, kernels
from nkern.backends.cpu import loader

ODD = 'a"\\\n\x1b[31m\ud800<b>'


def read(path):
    """Return a trace's facts and each rank's slices, having checked that those of a track nest."""
    trace = json.loads(path.read_text("ascii"))
    events, ranks, stacks = trace["traceEvents"], collections.defaultdict(list), collections.defaultdict(list)
    names = {(x["name"], x["pid"], x.get("tid")): x["args"].get("name") for x in events if x["ph"] == "M"}
    for x in (x for x in events if x["ph"] == "X"):
        x["start"], stack = round(x["ts"] * 1000), stacks[x["tid"]]
        x["end"], x["track"] = x["start"] + round(x["dur"] * 1000), names["thread_name", x["pid"], x["tid"]]
        while stack and stack[-1]["end"] <= x["start"]:
            stack.pop()
        x["parent"] = stack[-1] if stack else None
        assert x["dur"] >= 0 and (not stack or stack[-1]["start"] <= x["start"] <= x["end"] <= stack[-1]["end"])
        stack.append(x)
        ranks[int(names["process_name", x["pid"], None].split()[1])].append(x)
    assert trace["otherData"]["format"] == "nkern-trace/1"
    return trace["otherData"], ranks


def of(slices, *categories):
    return [x for x in slices if x["cat"] in categories]


def here():
    return f"test_profile.py:{sys._getframe(1).f_lineno}"


def test_each_compiled_kernel_is_an_event_and_gives_the_same_bits(compiled, setting, tmp_path, rng):
    setting("NKERN_NUM_THREADS", 2)
    loader.load.cache_clear()
    x, w = (nk.asarray(rng.normal(size=(256, 256)).astype(np.float32)) for _ in range(2))
    f, inside = nk.jit(lambda x, w: (x + x) @ w @ w), here()
    with nk.profile(tmp_path / "t.json"):
        timed, outside = f(x, w), here()
    slices, plan = read(tmp_path / "t.json")[1][0], f.explain(x, w)
    assert timed.numpy().tobytes() == f(x, w).numpy().tobytes()
    assert [x["name"] for x in of(slices, "kernel")] == ["add", "matmul", "matmul"] == [x.ops[0] for x in plan.kernels]
    last, size = of(slices, "kernel")[-1], "(256, 256) float32"
    facts = {"line": inside, "reads": f"{size}, {size}", "writes": size, "bytes": 3 * 2**18, "target": "compiled"}
    assert facts.items() <= last["args"].items()
    assert (last["parent"]["name"], last["parent"]["args"]["line"]) == ("<lambda>", outside)
    assert {"compile matmul", "load matmul"} & {x["name"] for x in of(slices, "compile")}


def test_eager_calls_name_each_line_that_makes_them_and_each_thread_has_a_track(setting, tmp_path, capsys):
    setting("NKERN_TARGET", "numpy")
    x, thread = nk.eye(3), threading.Thread(target=lambda: kernels.softmax(np.ones(3)), name=ODD)
    with nk.profile(tmp_path / "t.json"):
        _, first = nk.exp(x), here()
        _, second = nk.exp(x), here()
        nk.linalg.inv(x)
        thread.start()
        thread.join()
    slices = read(tmp_path / "t.json")[1][0]
    assert [x["args"]["line"] for x in of(slices, "kernel") if x["name"] == "exp"] == [first, second]
    assert [x["name"] for x in of(slices, "routine")] == ["inv"]
    assert {x["track"] for x in slices if x["name"] == "softmax"} == {repr(ODD)[1:-1]}
    assert second in capsys.readouterr().out


@pytest.mark.ranks
def test_waiting_is_told_from_moving_and_blamed_on_the_slowest_rank(folder, group, capsys):
    x, last = nk.asarray(np.arange(8.0), sbp=S(0)), group.size - 1
    total = nk.jit(lambda x: nk.sum(x).to(sbp=nk.B))
    for _ in range(2):
        total(x), group.all_reduce(np.ones(3))
    with nk.profile(folder / "t.json"):
        time.sleep(0.4 * (nk.rank() == last))
        group.all_reduce(np.ones(3))
        handles = [group.all_gather_async(np.ones(2), instance=f"{ODD}{at}") for at in range(3)]
        assert all(len(handle.wait()) == 2 * group.size for handle in handles)
        with comm.record() as calls:
            assert float(total(x)) == 28
    facts, ranks = read(folder / "t.json")
    assert sorted(ranks) == list(range(group.size)) and facts["slowest_rank"] == last and len(calls) == bool(last)
    for rank, slices in ranks.items():
        first, *others = (x for x in of(slices, "collective") if x["track"] == "MainThread")
        assert (first["name"], first["args"]["tensor"], first["args"]["bytes"]) == ("all_reduce", "(3,) float64", 24)
        assert [x["args"]["ops"] for x in others] == ["to"] * bool(last)
        assert sum(x["track"] == "in flight" for x in of(slices, "collective")) == len(of(slices, "wait")) == 3
        waits = [x for x in of(slices, "waiting") if x["parent"] is first]
        arrival = of(ranks[last], "collective")[0]["start"]
        assert [(x["args"]["rank"], x["end"]) for x in waits] == [(last, arrival)] * (rank != last)
        assert facts["seconds"][str(rank)]["python" if rank == last else "waiting"] > 0.2
    printed = capsys.readouterr().out
    assert all(len(line) <= 80 or " " not in line for line in printed.splitlines())
    assert bool(printed) == (nk.rank() == 0) and (f"Slowest: rank {last}," in printed) == (nk.rank() == 0 < last)


@pytest.mark.ranks
def test_a_call_that_one_rank_refuses_is_an_event_on_all(folder, group):
    with nk.profile(folder / "t.json"), pytest.raises(comm.CollectiveError):
        group.all_reduce(1, "add" if nk.rank() else "no such merge")
    for slices in read(folder / "t.json")[1].values():
        assert [x["args"]["error"] for x in of(slices, "collective")] == ["CollectiveArgumentError"]


@pytest.mark.ranks
def test_bad_input_is_refused_on_every_rank_before_the_work(folder):
    cases = [(folder / "none/t.json", 9, FileNotFoundError), (folder, 9, IsADirectoryError), (3, 9, TypeError)]
    cases += [(folder / "t.json", 0, ValueError)] + [(folder / str(nk.rank()), 9, ValueError)] * (nk.world_size() > 1)
    for path, most, kind in cases:
        with pytest.raises(kind) as caught, nk.profile(path, max_events=most):
            pytest.fail("the block ran")
        assert isinstance(caught.value, nk.Error)
    with nk.profile(folder / "t.json"), pytest.raises(nk.ArgumentError, match="nest"), nk.profile(folder / "inner"):
        pytest.fail("the block ran")
    assert os.listdir(folder) == ["t.json"]


@pytest.mark.ranks
def test_events_past_the_limit_are_counted(folder, group, capsys):
    with nk.profile(folder / "t.json", max_events=4 * group.size):
        for _ in range(10):
            group.barrier()
    facts, ranks = read(folder / "t.json")
    assert facts["dropped_events"] == 6 * group.size and len(of(ranks[0], "collective")) == 4
    assert (f"{6 * group.size} events were dropped" in capsys.readouterr().out) == (nk.rank() == 0)


def test_a_failed_write_keeps_the_old_file_and_the_blocks_own_error(tmp_path, monkeypatch):
    (path := tmp_path / "t.json").write_text("old")
    monkeypatch.setattr(
        "nkern.tools.profiler.chrome_trace.write", lambda file, *_: file.write("{") and os.write(-1, b"")
    )
    with pytest.raises(nk.FileError, match=r"t\.json"), nk.profile(path):
        pass
    with pytest.raises(ZeroDivisionError), nk.profile(path):
        _ = 1 / 0
    assert os.listdir(tmp_path) == ["t.json"] and path.read_text() == "old"


def test_exceptions_on_some_ranks_and_machines_with_other_clocks(tmp_path):
    source = f"""
        import os, sys, time
        sys.path.insert(0, {str(ROOT / "tests/support")!r})
        import machines
        machines.arrange()
        from nkern.comm import timeline
        os.chdir({str(tmp_path)!r})
        group, rank = nk.comm.world(), nk.rank()
        timeline.now = lambda: time.monotonic_ns() + 10**12 * rank
        for raisers in ([0], [1], [0, 1]):
            try:
                with nk.profile(f"{{raisers}}.json"):
                    group.barrier()
                    if rank in raisers:
                        raise KeyError(rank)
                    # The other rank comes only once it has left the block.
                    group.barrier()
            except KeyError as error:
                assert error.args == (rank,) and error.__context__ is None
                group.barrier()
    """
    printed = script(source, 2, env={"NKERN_TEST_MACHINE": "hosts=ab"}, timeout=120).stdout
    assert read(tmp_path / "[0].json")[0]["absent_ranks"] == [1] and "Nothing is shown of rank 1" in printed
    assert "KeyError ended the block on rank 1." in printed
    facts, ranks = read(tmp_path / "[1].json")
    first, second = (of(ranks[rank], "collective")[0] for rank in ranks)
    assert max(first["start"], second["start"]) < min(first["end"], second["end"]) + facts["clock_error_seconds"] * 1e9
    assert 0 < facts["clock_error_seconds"] < 0.1


@pytest.mark.cuda
def test_a_gpus_kernel_has_run_when_its_event_ends(cupy, tmp_path, monkeypatch):
    if not gpu.is_interpreted():
        pytest.skip("it slows the interpreter's stream")
    from gpu_runtime import Stream as stream

    x = cupy.asarray(np.ones(8, np.float32))
    kernels.relu(x).get()
    queue = stream.queue
    monkeypatch.setattr(stream, "queue", lambda self, action: queue(self, lambda: (time.sleep(0.05), action())))
    with nk.profile(tmp_path / "t.json"):
        kernels.relu(x)
    (kernel,) = of(read(tmp_path / "t.json")[1][0], "kernel")
    assert kernel["args"]["target"] == "cuda" and kernel["dur"] >= 50_000
