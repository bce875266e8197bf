"""One contract, for all three kinds of worker. Ray is a real head and two worker nodes on loopback."""

import logging
import os
import sys
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from zlib import crc32

import psutil
import pytest
from objectives import STEPS, is_alive, tune, unbroken_value, wait_until, walk

import tunestream
from tunestream import InputError
from tunestream.refusal import ChangedStudyError
from tunestream.workers import resources, start_workers
from tunestream.workers.messages import DIED, Again, Job, Outcome, Saved, Started
from tunestream.workers.ray.cluster import LoopbackNode, connected, temporary_token
from tunestream.workers.ray.pool import worker_slots

PARAMS = {"x": 0.5, "y": 0.5}


class Cluster:
    def __init__(self, stack):
        self.stack = stack
        self.address = self.add_node(None, num_cpus=0).address()
        self.nodes = [self.add_node(self.address), self.add_node(self.address)]
        for node in self.nodes:
            node.address()

    def add_node(self, head, num_cpus=1):
        node = LoopbackNode(head, num_cpus=num_cpus, num_gpus=0, object_store_memory=100 * 2**20)
        return self.stack.enter_context(closing(node))


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        stack.enter_context(temporary_token())
        yield Cluster(stack)


def make_objective():
    """A closure, so that it travels by value, and `objectives` as the user's own module beside it."""

    def objective(trial):
        if (action := trial.params.get("action")) == "raise":
            raise ValueError("as asked")
        if action == "refuse":
            raise ChangedStudyError(None, ["the data is wrong"])
        if action == "die":
            os._exit(3)
        if action == "autosave":
            trial.autosave(0)
        if action == "warn":
            logging.getLogger("tunestream.data").warning("3 bad rows")
        trial.record(pid=os.getpid())
        return float("nan") if action == "diverge" else walk(trial)

    return objective


@pytest.fixture(autouse=True, scope="module")
def _in_the_folder_of_the_users_modules():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[1])
        yield


def finish(workers, *jobs):
    events = []

    def hear(slot, event):
        events.extend([] if isinstance(event, Started) else [event])

    wait_until(lambda: workers.wait(hear, 0) or len(workers.slots) >= len(jobs))
    for slot, job in zip(workers.slots, jobs, strict=False):
        workers.submit(slot, job)
    ended = lambda: sum(isinstance(event, Outcome | Again) for event in events)  # noqa: E731
    wait_until(lambda: workers.wait(hear, 1) or ended() == len(jobs))
    return events


def job(stop=STEPS, action=None, trial=0, **details):
    return Job(trial, PARAMS | {"action": action}, 0, stop, STEPS, **details)


@pytest.fixture(scope="class", params=["inline", "processes", "ray"])
def workers(request):
    ray = request.getfixturevalue("cluster").address if request.param == "ray" else None
    with closing(start_workers(make_objective(), 1 if request.param == "inline" else 2, ray)) as workers:
        workers.are_others = request.param != "inline"
        yield workers


class TestEveryKindOfWorker:
    @pytest.mark.parametrize("on_disk", [False, True])
    def test_a_paused_trial_goes_on_from_its_checkpoint(self, workers, on_disk, tmp_path):
        paused = finish(workers, job(5, folder=tmp_path if on_disk else None))[-1]
        assert (paused.state, paused.step, paused.value) == ("paused", 5, unbroken_value(PARAMS, steps=5))
        ended = finish(workers, job(checkpoint=paused.checkpoint))[-1]
        assert (ended.state, ended.value) == ("finished", unbroken_value(PARAMS))
        assert (ended.records["pid"] != os.getpid()) == workers.are_others

    def test_every_job_ends_once(self, workers):
        events = finish(workers, *(job(trial=number) for number in range(len(workers.slots))))
        assert sorted(e.trial for e in events if isinstance(e, Outcome)) == list(range(len(events)))

    def test_saves_inside_a_segment_arrive_in_order(self, workers):
        saves = [e.checkpoint for e in finish(workers, job(4, "autosave")) if isinstance(e, Saved)]
        assert [save.step for save in saves] == [1, 2, 3]
        assert finish(workers, job(checkpoint=saves[1]))[-1].value == unbroken_value(PARAMS)

    def test_a_damaged_checkpoint_is_not_used(self, workers, tmp_path):
        saved = finish(workers, job(5))[-1].checkpoint
        for content in (saved.content[:-1], tmp_path / "gone"):
            assert finish(workers, job(checkpoint=replace(saved, content=content))) == [
                Again(0, is_damaged=True)
            ]

    def test_a_bad_end_comes_with_its_cause(self, workers):
        failed, diverged = (
            finish(workers, job(action="raise"))[-1],
            finish(workers, job(action="diverge"))[-1],
        )
        assert (failed.state, diverged.state) == ("failed", "diverged")
        assert "ValueError: as asked" in failed.cause and "nan" in diverged.cause

    def test_a_job_out_of_time_pauses_early(self, workers):
        assert finish(workers, job(seconds=0))[-1].step == 1

    def test_warnings_reach_the_driver(self, workers, caplog):
        finish(workers, job(action="warn"))
        assert caplog.text.count("3 bad rows") == 1

    def test_a_worker_that_dies_is_replaced(self, workers):
        for _ in range(2 if workers.are_others else 0):
            assert finish(workers, job(action="die"))[-1].kind == DIED
        assert finish(workers, job())[-1].state == "finished"

    def test_a_fault_in_the_input_stops_the_study(self, workers):
        with pytest.raises(ChangedStudyError, match="the data is wrong"):
            finish(workers, job(action="refuse"))


def assert_whole(result, runs):
    assert result.steps_spent <= runs * STEPS
    assert result.best.value == unbroken_value(result.best.params)
    for trial in result.trials:
        assert trial.curve == [(step, unbroken_value(trial.params, steps=step)) for step, _ in trial.curve]


def test_a_segment_whose_worker_dies_runs_again_a_bounded_number_of_times(tmp_path):
    def objective(trial):
        with (tmp_path / f"calls-{trial.number}").open("a") as calls:
            calls.write("x")
        if trial.number == 1 or (trial.number == 2 and (tmp_path / "calls-2").read_text() == "x"):
            os.kill(os.getpid(), 9)
        return walk(trial)

    before = psutil.Process().children()
    result = tune(objective, workers=2, out=tmp_path / "study")
    assert [t.number for t in result.trials if t.state == "failed"] == [1]
    assert (tmp_path / "calls-1").read_text() == "xxx"
    assert "died of signal 9" in result.trials[1].cause
    assert_whole(result, 6)
    assert psutil.Process().children() == before


def test_no_worker_waits_for_a_round_to_end(tmp_path):
    def objective(trial):
        (tmp_path / str(trial.number)).touch()
        if trial.number == 0:
            wait_until((tmp_path / "4").exists, 120)
        return walk(trial)

    assert tune(objective, workers=2, budget="10x").trials[0].state == "finished"


def test_an_objective_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match="Cannot send the objective"):
        tune(lambda trial: lock, workers=2)


def test_each_local_worker_gets_a_gpu_or_a_share_of_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    found = resources.environments(3, 16, resources.visible_gpus())
    assert [(e["CUDA_VISIBLE_DEVICES"], e["OMP_NUM_THREADS"]) for e in found] == [
        ("2", "5"),
        ("5", "5"),
        ("2", "5"),
    ]
    assert resources.environments(32, 2, [])[0] == resources.thread_limits(1)
    assert [e["CUDA_VISIBLE_DEVICES"] for e in resources.environments(2, 8, list("01234"), 2)] == [
        "0,1",
        "2,3",
    ]
    with pytest.raises(InputError, match="takes 4 GPUs, and 3 can be seen"):
        resources.environments(2, 8, list("012"), 2)


def test_ray_has_a_worker_for_each_gpu_or_else_each_node():
    def node(name, alive=True, **resources):
        return {"NodeID": name, "Alive": alive, "Resources": resources}

    def found(nodes, count, each=None):
        return [(slot.node, slot.cpus, slot.gpus) for slot in worker_slots(nodes, count, each)]

    cpus = [node("head"), node("a", CPU=8), node("b", CPU=1), node("dead", alive=False, CPU=8)]
    assert found(cpus, 1) == [("a", 8, 0), ("b", 1, 0)]
    assert found(cpus, 4) == [("a", 4, 0), ("b", 0.5, 0)] * 2
    assert found([*cpus, node("g", CPU=8, GPU=2)], 1) == [("g", 4, 1)] * 2
    assert found([node("g", CPU=8, GPU=5), node("h", CPU=8, GPU=1)], 4, 2) == [("g", 4, 2)] * 2


def test_data_and_modules_reach_a_node_that_does_not_have_them(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    rows = "0123456789" * 2_000_000  # Too large to be sent in one piece.
    Path("data").mkdir()
    for name, text in {"data/rows": rows, "data/empty": "", "notes": "7", "mine.py": "N = 5"}.items():
        Path(name).write_text(text)

    class Objective:
        data = tmp_path / "data"

        def files(self):
            return [self.data]

        def relocate(self, mapping):
            self.data = mapping[self.data]

        def __call__(self, trial):
            import mine

            texts = [path.read_text() for path in (self.data / "rows", self.data / "empty", Path("notes"))]
            trial.record(checksums=[crc32(text.encode()) for text in texts])
            trial.record(paths=[str(self.data), mine.__file__, os.getcwd()])
            return len(list(trial.steps())) + mine.N

    with closing(start_workers(Objective(), 1, cluster.address, [Path("notes")])) as workers:
        os.utime("notes", (0, 0))  # Now the nodes don't find the driver's files at the driver's paths.
        outcome = finish(workers, job())[-1]
    assert outcome.value == STEPS + 5
    assert outcome.records["checksums"] == [crc32(text.encode()) for text in (rows, "", "7")]
    assert not any(path.startswith(str(tmp_path)) for path in outcome.records["paths"])


def test_an_open_connection_is_kept_and_shared_files_are_not_copied(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("7")

    def objective(trial):
        trial.record(path=str(Path("notes").resolve(strict=True)))
        return len(list(trial.steps()))

    with connected(cluster.address) as ray:
        with closing(start_workers(objective, 1, cluster.address, [Path("notes")])) as workers:
            outcome = finish(workers, job())[-1]
        assert ray.is_initialized()
    assert outcome.records["path"] == str(tmp_path / "notes")


@pytest.mark.parametrize("kind", ["processes", "ray"])
def test_fine_tuning_gives_the_same_losses_elsewhere(kind, request, model_folder, tmp_path, monkeypatch):
    import ray
    from studies import small_study

    monkeypatch.chdir(tmp_path)
    Path("edited.py").touch()
    connect, node_folders = ray.init, set()

    def edit_and_connect(*args, **options):
        os.utime("edited.py")  # Now the nodes don't find the driver's files at the driver's paths.
        connect(*args, **options)
        node_folders.update(Path(node["RayletSocketName"]).parents[1] for node in ray.nodes())

    monkeypatch.setattr(ray, "init", edit_and_connect)
    where = {"ray": request.getfixturevalue("cluster").address} if kind == "ray" else {"workers": 2}
    where["trials_per_pass"] = 2
    alone = tunestream.run(small_study(model_folder, tmp_path / "alone", budget="1x"))
    if kind == "ray":  # The plan is made on a worker, so it doesn't matter that the driver has no room.
        monkeypatch.setattr("tunestream.train.device.free_memory", lambda _: 0)
        monkeypatch.setattr("tunestream.train.precision.half_dtype", lambda _: 1 / 0)
    result = tunestream.run(small_study(model_folder, tmp_path / "spread", **where))
    assert result.default.validation == pytest.approx(alone.default.validation, rel=1e-5)
    assert result.best.validation <= result.default.validation and result.tokens <= 3 * 2000
    assert len(result.trials) > 1 and "failed" not in {trial.state for trial in result.trials}
    if kind == "ray":
        assert any(copy for folder in node_folders for copy in folder.rglob("model.safetensors"))


def test_a_sick_node_is_retired_and_a_hang_is_ended_on_ray(cluster, tmp_path, caplog):
    with connected(cluster.address) as ray:
        sick = worker_slots(ray.nodes(), 1)[0].node

    def objective(trial):
        import ray

        if ray.get_runtime_context().get_node_id() == sick:
            raise RuntimeError("CUDA error: uncorrectable ECC error")
        if trial.number == 1 and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            threading.Event().wait()
        return walk(trial)

    result = tune(objective, ray=cluster.address, timeout=2)
    assert {trial.state for trial in result.trials} <= {"finished", "paused"}
    assert f"node {sick[:8]} fails what worked before" in caplog.text
    assert "longer than the timeout" in caplog.text
    assert_whole(result, 6)


def test_a_node_is_killed_another_joins_and_nothing_is_lost(cluster, tmp_path, caplog):
    def objective(trial):
        import ray

        node = ray.get_runtime_context().get_node_id()
        trial.record(node=node)
        (tmp_path / f"node-{node}").touch()
        if trial.number >= 4:  # Both nodes wait here: for the kill, and then for the new node.
            (tmp_path / f"waiting-{os.getpid()}").touch()
            wait_until(lambda: len(list(tmp_path.glob("node-*"))) == 3, 200)
        return walk(trial)

    def kill_and_add():
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
        before.extend(tunestream.load(tmp_path / "study").segments)
        cluster.nodes.pop().close()
        cluster.nodes.append(cluster.add_node(cluster.address))

    before, chaos = [], threading.Thread(target=kill_and_add, daemon=True)
    chaos.start()
    result = tune(objective, ray=cluster.address, budget="10x", out=tmp_path / "study")
    chaos.join()
    assert "runs its segment again" in caplog.text
    assert before and result.segments[: len(before)] == before
    assert len({segment.records["node"] for segment in result.segments}) >= 2
    assert {trial.state for trial in result.trials} <= {"finished", "paused"}
    assert_whole(result, 10)


def test_every_socket_of_our_ray_nodes_is_on_loopback_and_no_dashboard_runs(cluster):
    processes = psutil.Process().children(recursive=True)
    sockets = [socket for process in processes if is_alive(process) for socket in process.net_connections()]
    addresses = {address.ip for socket in sockets for address in (socket.laddr, socket.raddr) if address}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    commands = [word for process in processes if is_alive(process) for word in process.cmdline()]
    assert not any(word.endswith("dashboard.py") for word in commands)


def test_ray_local_starts_and_removes_its_own_cluster():
    before = psutil.Process().children()
    assert_whole(tune(ray="local", workers=2), 6)
    assert psutil.Process().children() == before


def test_a_wrong_ray_address_or_a_missing_ray_is_refused(monkeypatch):
    import socket

    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="nothing answers"):
            tune(ray=f"127.0.0.1:{silent.getsockname()[1]}")
    with pytest.raises(InputError, match="is no address"):
        tune(ray="locl")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"\[ray\] extra"):
        tune(ray="local")


def test_each_part_of_a_divided_gpu_is_a_device(tmp_path, monkeypatch):
    listing = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d)
  MIG 3g.20gb     Device  0: (UUID: MIG-c7-73)
  MIG 3g.20gb     Device  1: (UUID: MIG-a2-1f)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-9e)"""
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert resources.visible_gpus() == ["MIG-c7-73", "MIG-a2-1f", "1"]
