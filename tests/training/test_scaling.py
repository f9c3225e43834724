"""Rewrites, sources of batches, checkpoints, several devices and processes, and the cache."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import terms
from samples import customers, trained

import glassfold as gf
from glassfold.cli.cache import is_private
from glassfold.core.primitives.families import Rows
from glassfold.core.recursion import nodes
from glassfold.core.semantics import compiling
from glassfold.core.semantics.running import forward_rule
from glassfold.core.semantics.tuning import (
    pool_by_axes,
    pool_first,
    split_once,
    transpose_outside,
    tune_network,
)
from glassfold.core.semantics.walk import Scope, walk
from glassfold.training import checkpoints, feeding
from glassfold.training.schedule import choose_capacities

ADAM = optax.adam(1e-2)
RANDOM = np.random.default_rng(0)
XS, YS = RANDOM.normal(size=(103, 4)), RANDOM.integers(2, size=103)
NET = (
    gf.dense(8, bias=False) >> gf.batch_norm() >> gf.relu >> gf.dropout(0.2) >> gf.dense(2)
).init(gf.Array(4))


@pytest.mark.parametrize(
    ("arch", "rewrite"),
    [
        (gf.max_pool((2, 3)), pool_by_axes),
        (gf.conv(3, 2, "relu") >> gf.max_pool(2, stride=1, padding=1), pool_first),
        (gf.batch_norm() >> gf.activation("leaky_relu") >> gf.max_pool(2), pool_first),
        (gf.max_pool((3, 2), stride=(2, 1), padding=1), pool_by_axes),
        (gf.conv(2, 1, "abs") >> gf.avg_pool(3, stride=1), None),
        (gf.relu >> gf.avg_pool(2), None),
        (gf.conv(2, 1, "abs") >> gf.max_pool(3, stride=1), tune_network),
    ],
)
def test_a_rewrite_keeps_values_and_gradients_even_at_ties(arch, rewrite, x64):
    net = arch.init(gf.Array(4, 6, 2), dtype="float64")
    assert rewrite(net) != net if rewrite else tune_network(net) == net
    assert pool_first(net) == net or rewrite is pool_first
    xs = RANDOM.integers(-2, 3, (3, 4, 6, 2)) + 0.5

    def meaning(change):
        def loss(net, xs):
            return jax.numpy.sin(
                walk(change(net), xs, Scope(forward_rule, Rows(3, xs.dtype)))
            ).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(net, xs)

    terms.assert_close(meaning(tune_network), meaning(lambda net: net))


MASKED = gf.dense(6, mask=np.arange(12).reshape(6, 2) % 3 > 0)
IN_LOOPS = [
    (gf.fold(gf.lstm(3)), {split_once, transpose_outside}),
    (gf.fold(gf.gru(1)), {split_once}),
    (gf.fold(gf.graph(lambda _, x: (MASKED(x),) * 2, state=gf.Array(6))), {transpose_outside}),
    (gf.map(gf.graph(lambda x: x[1:] * x[:1])) >> gf.reduce("sum"), set()),  # out of order
    (gf.map(gf.graph(lambda x: x[:1] * x[:1])) >> gf.reduce("sum"), set()),  # overlapping
]


@pytest.mark.parametrize(("arch", "rewrites"), IN_LOOPS)
def test_training_a_tuned_loop_has_the_values_and_gradients_of_the_plain_one(arch, rewrites, x64):
    net = arch.init(gf.Seq(gf.Array(2)), dtype="float64")
    for rewrite in (split_once, transpose_outside):
        assert any(rewrite(node) != node for _, node in nodes(net)) == (rewrite in rewrites)
    xs = gf.Padded(RANDOM.normal(size=(3, 4, 2)), np.int32([4, 4, 4]))

    def meaning(run):
        def loss(net, values):
            return jax.numpy.sin(run(net, gf.Padded(values, xs.lengths))).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(net, xs.values)

    terms.assert_close(
        meaning(lambda net, xs: gf.training_mode(net, xs, jax.random.key(0))[0]),
        meaning(lambda net, xs: walk(net, xs, Scope(forward_rule, Rows(3, np.dtype(float))))),
    )


def test_the_outermost_program_alone_instructs_the_compiler():
    negate = compiling.program(tune=lambda x: (("no_such_option", 1),))(lambda x: -x)
    assert jax.jit(lambda x: negate(x))(1.0) == -1
    with pytest.raises(Exception, match="no_such_option"):
        negate(1.0)


def test_buckets_change_the_padding_and_not_the_weights():
    net = (gf.fold(gf.rnn(3)) >> gf.dense(2)).init(gf.Seq(gf.Array(4)))
    xs, options = [XS[: 1 + n] for n in range(12)], {"epochs": 1, "batch_size": 4}
    one, two = (gf.fit(net, xs, YS[:12], buckets=n, **options).net for n in (1, 2))
    terms.assert_close(one, two, 1e-5)
    assert [len(choose_capacities(np.arange(1, 13), 1, n)) for n in (None, 2, 99)] == [1, 2, 12]


def test_the_program_does_not_grow_with_the_length():
    net = gf.bidirectional(gf.lstm(2), gf.gru(2)).init(gf.Seq(gf.Array(1)))
    step = jax.jit(jax.grad(lambda net, xs: net.batch(xs).sum()))
    short, long = (step.lower(net, np.zeros((2, n, 1))).as_text().count("\n") for n in (10, 1000))
    assert short == long


def pieces(size):
    return [(XS[i : i + size], YS[i : i + size]) for i in range(0, len(YS), size)]


def test_a_source_gives_the_weights_of_the_same_batches_in_memory(monkeypatch):
    monkeypatch.setattr(feeding, "PART_STEPS", 3)
    options = {"optimizer": ADAM, "epochs": 2, "shuffle": False}
    held = gf.fit(NET, XS, YS, batch_size=10, validation=(XS, YS), **options)
    streamed = gf.fit(NET, pieces(10), validation=lambda: iter(pieces(10)), **options)
    terms.assert_close((streamed.net, streamed.history), (held.net, held.history), 1e-5)
    terms.assert_close(gf.fit(NET, pieces(30), batch_size=10, **options).net, held.net, 1e-5)


def test_a_source_of_sequences():
    net = (gf.fold(gf.rnn(3)) >> gf.dense(2)).init(gf.Seq(gf.Array(4)))
    xs, options = [XS[: 1 + n % 7] for n in range(20)], {"epochs": 1, "shuffle": False}
    source = [(xs[i : i + 4], YS[i : i + 4]) for i in range(0, 20, 4)]
    terms.assert_close(
        gf.fit(net, source, **options).net,
        gf.fit(net, xs, YS[:20], batch_size=4, **options).net,
        1e-5,
    )


def test_a_source_is_not_kept(monkeypatch):
    monkeypatch.setattr(feeding, "PART_STEPS", 3)
    made, alive, honest = [], [], feeding.concatenate_stores

    def watched(stores):
        made.extend(weakref.ref(store[0]) for store in stores)
        alive.append(sum(ref() is not None for ref in made))
        return honest(stores)

    monkeypatch.setattr(feeding, "concatenate_stores", watched)
    gf.fit(NET, pieces(10) * 10, optimizer=ADAM, epochs=1)
    assert len(made) == 110 and max(alive) <= 6


@pytest.mark.parametrize(
    ("source", "message"), [(iter([]), "iterator"), ([], "no batch"), (XS, "targets")]
)
def test_a_source_that_cannot_serve_is_refused(source, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.fit(NET, source)


@pytest.mark.parametrize("data", [(XS, YS), (pieces(50),)], ids=["held", "streamed"])
def test_an_interrupted_run_resumes_to_the_same_weights(data, tmp_path, monkeypatch):
    options = {
        "optimizer": ADAM,
        "epochs": 6,
        "batch_size": 2,
        "validation": (XS, YS),
        "patience": 2,
    }
    options |= {"average": 0.9, "checkpoint": tmp_path / "progress"}
    whole, honest = gf.fit(NET, *data, **options), checkpoints.CheckpointFile.save

    def dying(self, progress, arrays, is_due):
        self.due = 0
        honest(self, progress, arrays)
        if progress.epoch == 2 and progress.steps:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints.CheckpointFile, "save", dying)
        patch.setattr("glassfold.training.trainer._SECONDS_PER_CALL", 0)
        gf.fit(NET, *data, **options)
    with pytest.raises(gf.GlassfoldError, match="other data or options"):
        gf.fit(NET, *data, **options, seed=1, resume=True)
    resumed = gf.fit(NET, *data, **options, resume=True)
    assert (resumed.net, resumed.epoch) == (whole.net, whole.epoch)
    terms.assert_close(resumed.history, whole.history, 1e-5)


def started(*words, **options):
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    given = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
    return subprocess.Popen([sys.executable, *map(str, words)], **given, **options)


def loopback():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def processes():
    running = []
    yield lambda *words: running.append(started(*words)) or running[-1]
    for process in running:
        process.kill()
        process.communicate()


def test_two_processes_of_two_devices_give_the_weights_of_one(tmp_path, processes):
    script = """
import sys, jax
from glassfold.training.devices import join
jax.config.update("jax_num_cpu_devices", 2)
join(sys.argv[1], 2, int(sys.argv[2]))
from training.test_scaling import *
options = {"optimizer": ADAM, "epochs": 3, "batch_size": 10, "validation": (XS, YS), "patience": 3}
gf.save(gf.fit(NET, XS, YS, **options).net, sys.argv[3] + "/all" + sys.argv[2])
own = gf.fit(NET, XS, YS, **options, devices=jax.local_devices())
gf.save(own.net, sys.argv[3] + "/own" + sys.argv[2])
with pytest.raises(gf.GlassfoldError, match="processes differ"):
    gf.fit(NET, XS + int(sys.argv[2]), YS, **options)
"""
    address = loopback()
    for process in [processes("-c", script, address, i, tmp_path) for i in (0, 1)]:
        _, complaints = process.communicate(timeout=300)
        assert process.returncode == 0, complaints
    alone = gf.fit(
        NET, XS, YS, optimizer=ADAM, epochs=3, batch_size=10, validation=(XS, YS), patience=3
    ).net
    for name in ("all0", "all1", "own1"):
        net = gf.load(tmp_path / name)
        terms.assert_close((net, net.batch(XS)), (alone, alone.batch(XS)), 1e-5)


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def test_when_a_process_dies_the_other_fails_and_the_run_resumes(tmp_path, processes):
    customers().to_csv(data := tmp_path / "data.csv", index=False)
    command = "-m", "glassfold", "train", data, "--target", "churn", "--epochs", 40, "--json"
    together = "--coordinator", loopback(), "--processes", 2, "--process"
    first, second = (
        processes(*command, "--out", tmp_path / f"{i}.gf", *together, i) for i in (0, 1)
    )
    wait_for(tmp_path / "0.gf.checkpoint" / "0.progress", first)
    second.send_signal(signal.SIGKILL)
    assert "another process" in first.communicate(timeout=300)[1] and first.returncode == 2
    assert {path.name for path in tmp_path.iterdir()} == {"data.csv", "0.gf.checkpoint"}

    out, _ = processes(*command, "--out", tmp_path / "0.gf", "--resume").communicate(timeout=300)
    unbroken = trained(data, "churn", epochs=40)
    assert json.loads(out)["rows"] == 80 and not (tmp_path / "0.gf.checkpoint").exists()
    terms.assert_close(gf.load(tmp_path / "0.gf"), unbroken.net, 1e-4)


@pytest.mark.parametrize("count", [1, 2])
def test_a_worker_that_is_told_to_stop_leaves_a_checkpoint_and_so_do_the_others(
    count, tmp_path, processes
):
    customers().to_csv(data := tmp_path / "data.csv", index=False)
    command = "-m", "glassfold", "train", data, "--target", "churn", "--out", tmp_path / "model.gf"
    command += "--net", "additive", "--epochs", 10**5
    together = ("--coordinator", loopback(), "--processes", 2, "--process") * (count > 1)
    each = [processes(*command, *together, *[i] * (count > 1)) for i in range(count)]
    wait_for(tmp_path / "model.gf.checkpoint" / "0.progress", each[0])
    each[-1].terminate()
    said = [process.communicate(timeout=300)[1] for process in each]
    assert [process.returncode for process in each] == [143] * count, said
    assert "--resume" in said[0] and (tmp_path / "model.gf.checkpoint" / "0.progress").exists()


@pytest.mark.parametrize("process", [0, 1])
def test_a_peer_that_never_comes_gives_one_message(process, tmp_path, processes):
    together = "--coordinator", loopback(), "--processes", 2, "--process", process, "--wait", 2
    alone = processes("-m", "glassfold", "train", "data.csv", "--out", tmp_path / "m.gf", *together)
    (said,) = alone.communicate(timeout=120)[1].splitlines()
    assert alone.returncode == 2 and said.startswith("error: After 2 seconds, not all 2 processes")


def test_an_ensembles_members_take_a_device_each_and_learn_the_same(tmp_path, processes):
    script = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 2)
from training.test_scaling import *
from glassfold.training.trainer import Trainer
used, run = set(), Trainer.run
Trainer.run = lambda t, show: used.add(tuple(t.settings.devices.mesh.devices)) or run(t, show)
trained(customers(), "churn", epochs=3).save(sys.argv[1])
assert used == {(device,) for device in jax.devices()}
"""
    process = processes("-c", script, tmp_path / "model.gf")
    alone, (_, complaints) = (
        trained(customers(), "churn", epochs=3),
        process.communicate(timeout=300),
    )
    assert process.returncode == 0, complaints
    terms.assert_close(gf.load(tmp_path / "model.gf"), alone.net, 1e-4)


def test_the_commands_keep_a_cache_that_only_its_owner_can_reach(tmp_path, monkeypatch, processes):
    gf.save(NET, tmp_path / "net.gf")
    np.save(tmp_path / "xs.npy", XS)
    monkeypatch.setenv("GLASSFOLD_CACHE", str(tmp_path / "cache"))
    first, again = (
        processes(
            "-m", "glassfold", "predict", tmp_path / "net.gf", tmp_path / "xs.npy"
        ).communicate()
        for _ in range(2)
    )
    assert first == again and not again[1]
    (folder,) = (tmp_path / "cache").iterdir()
    assert is_private(folder) and any(folder.iterdir())
    folder.parent.chmod(0o777)
    assert not is_private(folder)
