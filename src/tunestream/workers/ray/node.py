"""The entry point of a Ray node that uses loopback only. `cluster.LoopbackNode` starts it.

`ray start` and `ray.init()` are avoided: even with the dashboard and usage reports off, they start a
dashboard process that queries the metadata addresses of three clouds.
"""

import json
import os
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import psutil


def _exit_with_parent(folder: str) -> None:
    """The parent holds the other end of stdin, so this also works if the parent gets SIGKILL."""
    sys.stdin.buffer.read()
    _shut_down(folder)


def _shut_down(folder: str) -> None:
    children = psutil.Process().children(recursive=True)
    for child in children:
        try:
            child.kill()
        except psutil.Error:
            continue
    psutil.wait_procs(psutil.Process().children(), timeout=5)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _start(folder: str, head: str | None, options: dict[str, Any]) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError(
            "This version of Ray starts its dashboard in a way that tunestream can't turn off."
        )
    params = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head,
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        resources={"TPU": 0},  # Ray asks Google's metadata server about any TPU that it finds.
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        **options,
    )
    return NodeWithoutDashboard(params, head=head is None, shutdown_at_exit=False, spawn_reaper=False)


if __name__ == "__main__":
    folder, head, options = json.loads(sys.argv[1])
    address_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    watcher = threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True)
    watcher.start()
    try:
        node = _start(folder, head, options)
        print(node.gcs_address, file=address_pipe, flush=True)
        watcher.join()
    except Exception:
        traceback.print_exc()
        for log in sorted(Path(folder).glob("session_latest/logs/*.err")):
            print(log.read_text(errors="replace")[-1000:], file=sys.stderr, flush=True)
    finally:
        _shut_down(folder)
