"""Connect to a Ray cluster, or start one on this machine."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from tunestream.errors import InputError, import_extra
from tunestream.urls import redact
from tunestream.workers import resources


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module. A connection that the user's program has made is used, and left open."""
    ray = import_extra("ray", "ray", "Running on Ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            if address == "local":
                stack.enter_context(temporary_token())
                node = loopback_node(
                    num_cpus=resources.usable_cores(), num_gpus=len(resources.visible_gpus())
                )
                address = stack.enter_context(node)
            if address != "auto" and _reachable_host(address) in ("127.0.0.1", "localhost", "::1"):
                stack.enter_context(_on_loopback())
            stack.callback(ray.shutdown)
            _connect(ray, address)
        yield ray


@contextmanager
def loopback_node(head: str | None = None, **options: Any) -> Iterator[str]:
    """A head node, or with `head` a worker node. Yields the head's address. `options` go to Ray.

    `ray start` and `ray.init()` are avoided: even with the dashboard and usage reports off, they start a
    dashboard process that queries the metadata addresses of three clouds.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    short = None if len(tempfile.gettempdir()) < 20 else "/tmp"  # A socket's path has at most 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir=short, ignore_cleanup_errors=True) as folder:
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
        with _on_loopback(), patch.object(Node, "start_api_server"):
            node = Node(params, head=head is None, shutdown_at_exit=False)
        try:
            yield node.gcs_address
        finally:
            node.kill_all_processes(check_alive=False, wait=True)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Stops Ray from finding its own address by aiming a socket at a public one, here and in children."""
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False), patch.dict(os.environ, variables):
        yield


@contextmanager
def temporary_token() -> Iterator[None]:
    """A new auth token for this process and the nodes started in the block, to keep other users out."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def reread_variables() -> None:
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    try:
        with patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)):
            reread_variables()
            yield
    finally:
        reread_variables()


def _reachable_host(address: str) -> str:
    """Fails fast: Ray would retry a wrong address for minutes."""
    advice = 'Give the head node\'s HOST:PORT, ray://HOST:PORT, "auto" or "local".'
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise InputError(f'ray: "{redact(address)}" is no address. {advice}') from None
    except OSError as error:
        raise InputError(f"ray: nothing answers at {redact(address)} ({error}). {advice}") from None
    return parts.hostname


def _connect(ray: Any, address: str) -> None:
    on_sigterm, on_error = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"ray: cannot join the cluster at {redact(address)}: {redact(str(error))}\n"
            "Run on one of its nodes, with the same versions of Python and Ray, or use its ray:// address."
        ) from error
    finally:
        sys.excepthook = on_error
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
