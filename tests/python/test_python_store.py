"""That each call reaches the library with its arguments. The C++ tests cover what it does there."""

import copy
import logging
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest

import kvstore
from expecting import fails


def test_keys_and_lists(local):
    local.set_optimizer("add")
    local.init([3, "größe", np.int64(4)], (np.zeros(1), np.zeros(2), np.zeros(3)))
    local.push(["3", 4], [np.ones(1), np.ones(3)])
    local.push("größe", [np.ones(2), np.ones(2)])
    assert [each.sum() for each in local.pull((3, "größe", "4"))] == [1, 4, 3]
    outs = [np.empty(1), np.empty(1)]
    assert local.pull(3, outs) is outs
    assert [out.item() for out in outs] == [1, 1]
    assert local.pull([]) == []


def test_optimizers_for_all_keys_or_some(local):
    keys = ["a", "b", "c", "d"]
    local.init(keys, [np.zeros(1)] * 4)
    local.set_optimizer("sgd", lr=np.float32(0.5), maximize=np.True_)
    local.set_optimizer("adam", key=["b", "c"], betas=(0.5, np.float64(0.5)), eps=0)
    local.set_learning_rate(2)
    local.set_learning_rate(3, key="c")
    local.set_learning_rate(np.float32(4), key=["d"])
    local.push(keys, [np.full(1, 2.0)] * 4)
    assert [each.item() for each in local.pull(keys)] == pytest.approx([4, -2, -3, 8])


def test_compression(local):
    local.init(["a", "b"], [np.zeros(2, np.float32)] * 2)
    local.set_compression("2bit", threshold=0.25)
    local.set_compression("none", key="b")
    local.push(["a", "b"], [np.float32([0.125, -9])] * 2)
    assert [each.tolist() for each in local.pull(["a", "b"])] == [[0, -0.25], [0.125, -9]]


@pytest.mark.parametrize(
    ("call", "code", "complaint"),
    [
        (lambda kv: kv.pull("nope"), "NOT_FOUND", "'nope'"),
        (lambda kv: kv.push("nope", np.ones(1)), "NOT_FOUND", "'nope'"),
        (lambda kv: kv.pull(1.0), "INVALID_ARGUMENT", "type float"),
        (lambda kv: kv.pull(b"w"), "INVALID_ARGUMENT", "type bytes"),
        (lambda kv: kv.pull(True), "INVALID_ARGUMENT", "type bool"),
        (lambda kv: kv.pull("\udc80"), "INVALID_ARGUMENT", "UTF-8"),
        (lambda kv: kv.push(["w", "w"], np.ones(1)), "INVALID_ARGUMENT", "2 keys and 1 arrays"),
        (lambda kv: kv.push("w", 1.0), "INVALID_ARGUMENT", "got a float"),
        (lambda kv: kv.set_optimizer("sgdd"), "NOT_FOUND", "sgdd"),
        (lambda kv: kv.set_optimizer("sgd", rl=1), "INVALID_ARGUMENT", "rl"),
        (lambda kv: kv.set_optimizer("sgd", lr=None), "INVALID_ARGUMENT", "'lr' is None"),
        (lambda kv: kv.allreduce(np.ones(1), "avg"), "INVALID_ARGUMENT", "sum, min, max, mean"),
        (lambda kv: kv.allreduce(np.arange(1), "mean"), "INVALID_ARGUMENT", "floating-point"),
        (lambda kv: kv.allgather(np.ones(1), np.ones(2)), "INVALID_ARGUMENT", "fit each other"),
        (lambda kv: kv.allgather(*np.ones((2, 1)), lengths=1), "INVALID_ARGUMENT", "an integer"),
        (lambda kv: kv.allgather(*np.ones((2, 1)), lengths=[-1]), "INVALID_ARGUMENT", "is -1"),
        (lambda kv: kv.allocate([-1]), "INVALID_ARGUMENT", "negative"),
        (lambda kv: kv.allocate([1], np.uint8), "INVALID_ARGUMENT", "uint8"),
        (lambda kv: kv.table("t", 2, init="ones"), "INVALID_ARGUMENT", "zeros, uniform, normal"),
        (lambda kv: kv.table("t", 2, seed=-1), "INVALID_ARGUMENT", "seed is -1"),
        (lambda kv: kv.table("t", 2, lr=0.1), "INVALID_ARGUMENT", "no option 'lr'"),
        (lambda kv: kv.table("t", 2).pull([1.5]), "INVALID_ARGUMENT", "1.5 is not an id"),
        (lambda kv: kv.table("t", 2).pull([2**64]), "INVALID_ARGUMENT", "is not an id"),
        (lambda kv: kv.table("t", 2).pull([[1], [2, 3]]), "INVALID_ARGUMENT", "is not an id"),
        (lambda kv: kv.save("x", "text"), "INVALID_ARGUMENT", "as bytes"),
        (lambda kv: kv.load("/no/such\udcff"), "NOT_FOUND", r"such\\xff"),
        (lambda kv: copy.copy(kv), "FAILED_PRECONDITION", "another process"),
        (lambda _: kvstore.create("nccl"), "INVALID_ARGUMENT", "not a store type"),
        (lambda _: kvstore.create(config={"TIMEOUT": 1}), "INVALID_ARGUMENT", "TIMEOUT"),
        (lambda _: kvstore.connect("/no/such"), "NOT_FOUND", "job file"),
    ],
)
def test_a_bad_call_says_why_and_changes_nothing(local, call, code, complaint):
    local.init("w", np.full(1, 7.0))
    with fails(code, complaint):
        call(local)
    assert local.pull("w").item() == 7


def test_an_error_keeps_its_code_when_pickled():
    error = pickle.loads(pickle.dumps(kvstore.Error(kvstore.ErrorCode.DATA_LOSS, "gone")))
    assert (type(error), error.code.name, str(error)) == (kvstore.Error, "DATA_LOSS", "gone")


def test_a_closed_store_refuses_calls(local):
    local.close()
    with fails("FAILED_PRECONDITION", "closed"):
        local.barrier()
    assert (local.type, local.rank, local.num_workers, local.restarted) == ("local", 0, 1, False)


def test_ids_of_every_kind_name_the_same_rows(local):
    table = local.table("t", dim=2, dtype=np.int64, optimizer="add")
    assert (table.name, table.dim, table.dtype) == ("t", 2, "int64")
    table.push([2**64 - 1, 2**63 + 1, 5], np.array([[1, 1], [2, 2], [3, 3]]))
    assert table.pull(np.int32([[5], [-1]])).tolist() == [[[3, 3]], [[1, 1]]]
    assert table.pull(np.uint64([2**63, 2**63 + 1]))[:, 0].tolist() == [0, 2]
    assert table.pull(range(4, 6), async_op=True).wait()[:, 0].tolist() == [0, 3]
    assert table.pull(5).tolist() == [3, 3]
    assert table.pull([]).shape == (0, 2)


def test_table_options(local):
    drawn = [
        local.table(seed, 1000, init="uniform", scale=2, seed=seed).pull([1]) for seed in (1, 2)
    ]
    assert 1.9 < np.abs(drawn[0]).max() <= 2
    assert not np.array_equal(*drawn)

    row = np.ones((1, 1), np.float32)
    choosy = local.table("choosy", 1, admit_after=2, max_age=2, optimizer="add")
    counts = [choosy.push([each], row) and choosy.count_rows() for each in (1, 1, 2, 3)]
    assert counts == [0, 1, 1, 0]

    ids, rows = np.arange(10_000), np.ones((10_000, 1), np.float32)
    limits = {"max_bytes": 10_000, "partitions": 1, "optimizer": "add"}
    local.table("evicts", 1, when_full="evict", **limits).push(ids, rows).wait()
    refused = local.table("refuses", 1, **limits).push(ids, rows)
    with fails("RESOURCE_EXHAUSTED", "refuses"):
        refused.wait()


def test_close_raises_what_nobody_waited_for():
    with fails("RESOURCE_EXHAUSTED", "full"), kvstore.create() as kv:
        table = kv.table("full", 1, max_bytes=10_000, optimizer="add")
        table.push(np.arange(10_000), np.ones((10_000, 1), np.float32))


def test_rows_of_several_keys_in_one_call(pair, key):
    keys = [key + "/table", key + "/matrix"]

    def work(kv):
        kv.table(keys[0], 1, dtype="float64")
        kv.init(keys[1], np.zeros((3, 2)))
        kv.set_optimizer("add", key=keys)
        ids, rows = np.array([kv.rank, 2]), np.ones((2, 2))
        kv.push_rows(keys, [[9], ids], [np.ones((1, 1)), rows])
        ids[:], rows[:] = 0, 0
        return [each.tolist() for each in kv.pull_rows(keys, [[9], [1, 2]])]

    assert pair.run(work) == [[[[2]], [[1, 1], [2, 2]]]] * 2


def test_collective_calls(pair):
    def work(kv):
        arrays = [np.array([kv.rank + 2]) for _ in range(4)]
        kv.broadcast(arrays[0], root=1)
        for array, op in zip(arrays[1:], ("sum", "min", "max"), strict=True):
            kv.allreduce(array, op)
        kv.barrier()
        return kv.rank, kv.num_workers, kv.num_servers, [array.item() for array in arrays]

    assert pair.run(work) == [(rank, 2, 2, [3, 5, 2, 3]) for rank in (0, 1)]


def test_gather_scatter_and_mean(pair):
    def work(kv):
        stacked, joined, mean = np.empty((2, 2)), np.empty(3), np.array([kv.rank + 2.0])
        # An input need not be contiguous.
        kv.allgather(np.arange(4.0)[kv.rank :: 2], stacked)
        part = np.full(1 + kv.rank, kv.rank + 5.0)
        kv.allgather(part, joined, lengths=np.array([1, 2]))
        kv.reduce_scatter(np.arange(3.0) * (1 + kv.rank), part, "max", lengths=[1, 2])
        kv.allreduce(mean, "mean")
        return stacked.tolist(), joined.tolist(), mean.item(), part.tolist()

    shared = [[0, 2], [1, 3]], [5, 6, 6], 2.5
    assert pair.run(work) == [(*shared, [0]), (*shared, [2, 4])]


def test_parts_that_the_servers_have_no_room_for_are_refused_and_the_job_goes_on():
    def work(kv):
        whole = np.zeros((2, 10 << 20))
        with fails("RESOURCE_EXHAUSTED", r"(?i)allgather\(float64\[2, 10485760\]\) does not fit"):
            kv.allgather(whole[kv.rank], whole)
        with fails("RESOURCE_EXHAUSTED", r"(?i)reduce_?scatter.* does not fit"):
            kv.reduce_scatter(whole, whole[kv.rank])
        kv.allgather(np.float64(kv.rank + 1), whole[0, :2])
        return whole[0, :2].tolist()

    with kvstore.Cluster(num_workers=2, config={"KVSTORE_SERVER_MEMORY": 200 << 20}) as cluster:
        assert cluster.run(work) == [[1, 2]] * 2


def test_a_worker_that_returns_early_holds_nobody_back(pair, key):
    def work(kv):
        kv.set_optimizer("add", key=key)
        kv.init(key, np.zeros(1))
        for _ in range(1 + 2 * kv.rank):
            kv.push(key, np.ones(1))
        return kv.pull(key).item()

    assert pair.run(work) == [2, 4]


def test_checkpoints(local, tmp_path):
    path = tmp_path / "mödel"
    local.set_optimizer("add")
    local.init("w", np.zeros(1))
    saved = []
    for step in range(5):
        saved.append(local.save_every(3, step, path, bytearray(b"\0\xff")))
        local.push("w", np.ones(1))
    assert saved == [False, False, False, True, False]
    with kvstore.create() as other:
        assert other.load(str(path)) == b"\0\xff"
        other.init("w", np.zeros(1))
        assert (other.resume("w").steps, other.pull("w").item()) == (3, 3)


def test_options_of_checkpoints(local, tmp_path, capfd):
    local.set_optimizer("sgd")
    local.init(["w", "größe"], [np.zeros(1), np.zeros(1)])
    for step in range(1, 5):
        local.save_every(1, step, tmp_path, b"%d" % step, keep=3)
    assert len(list(tmp_path.glob("kvstore-0*"))) == 3
    local.push("w", np.full(1, np.nan))
    with fails("FAILED_PRECONDITION", "key 'w' has NaN"):
        local.save(tmp_path)
    assert local.save_every(1, 1, tmp_path, allow_nan=True)
    local.save(tmp_path, b"last", keep=1, allow_nan=True)
    assert len(list(tmp_path.glob("kvstore-0*"))) == 1

    with kvstore.create() as other:
        other.init("module.w", np.zeros(1))
        with fails("FAILED_PRECONDITION", "store has 'module.w'.* checkpoint has 'größe', 'w'"):
            other.load(tmp_path)
        assert other.load(tmp_path, allow_unrelated=True).unexpected_keys == ["größe", "w"]
        other.init("w", np.zeros(1))
        loaded = pickle.loads(pickle.dumps(other.load(tmp_path)))
    assert loaded == b"last"
    assert (loaded.missing_keys, loaded.unexpected_keys) == (["module.w"], ["größe"])
    assert "has 1 of the store's 2 key(s). Only the store has 'module.w'" in capfd.readouterr().err


def test_a_checkpoints_path_may_begin_at_home_and_is_no_url(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    local.save("~/m", b"at home")
    assert local.load(tmp_path / "home" / "m") == local.load(Path("~/m")) == b"at home"
    for url in ("s3://b/m", Path("s3://b/m"), "hdfs:///m"):
        with fails("INVALID_ARGUMENT", "is a URL"):
            local.save(url)
    for path in ("./s3:/m", "at 12:00/m", "a/~"):
        local.save(path)
    assert {each.name for each in tmp_path.iterdir()} == {"home", "s3:", "at 12:00", "a"}


def test_a_reader(pair, key):
    big, table = key + "/big", key + "/table"

    def work(kv):
        kv.init(key, np.zeros(1 << 17), unsplit=True)
        kv.init(big, np.ones(1 << 17))
        kv.table(table, 2, optimizer="add").push([4], np.ones((1, 2), np.float32))

    pair.run(work)
    with kvstore.connect(pair.job_file) as reader:
        assert reader.pull(big).sum() == 1 << 17
        assert reader.pull_rows(table, [4, 5], async_op=True).wait().tolist() == [[2, 2], [0, 0]]
        assert [info[1:] for info in reader.keys() if info.name.startswith(key)] == [  # noqa: SIM118
            ("float64", (1 << 17,), True, False),
            ("float64", (1 << 17,), False, False),
            ("float32", (0, 2), False, True),
        ]
        out = np.empty(1 << 17)
        assert reader.pull_whole(key, out) == 0
        assert reader.pull_newer(key, out, 0, timeout=0) is None
        pair.run(lambda kv: kv.push(key, np.ones(1 << 17)))
        assert (reader.pull_newer(key, out, 0, timeout=20), out[-1]) == (1, 2)
        with fails("NOT_FOUND", "nope"):
            reader.pull("nope")

        closer = threading.Timer(0.05, reader.close)
        closer.start()
        with fails("FAILED_PRECONDITION", "closed"):
            reader.pull_newer(key, out, 1, timeout=20)
        closer.join()


def test_callbacks_may_wait_start_transfers_and_raise(pair, key, caplog):
    first, second = pair.stores
    pair.run(lambda kv: (kv.set_optimizer("add", key=key), kv.init(key, np.zeros(1))))
    seen = []

    def go_on(future):
        seen.append((future.wait().item(), first.pull(key).item()))
        if len(seen) < 3:
            start()

    def start():
        future = first.pushpull(key, np.ones(1), np.empty(1), async_op=True)
        assert not future.done()
        future.add_done_callback(lambda _: 1 / 0)
        future.add_done_callback(go_on)
        second.skip(key)
        return future

    with caplog.at_level(logging.ERROR):
        earliest = start()
        first.wait_all()
    assert seen == [(1, 1), (2, 2), (3, 3)]
    assert caplog.text.count("ZeroDivisionError") == 3
    earliest.add_done_callback(seen.append)
    assert seen[-1] is earliest
