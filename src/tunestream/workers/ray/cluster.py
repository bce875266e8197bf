"""Connect to a Ray cluster, or start one on this machine."""

import json
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from tunestream.errors import InputError, TunestreamError, import_extra
from tunestream.urls import redact
from tunestream.workers import resources

_LOOPBACK_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what stops Ray finding its own address by aiming a socket at a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class LoopbackNode:
    """A head node, or with `head` a worker node. It ends with this process. `options` go to Ray."""

    def __init__(self, head: str | None = None, **options: Any) -> None:
        # Ray's socket paths must stay under 107 bytes, which a long TMPDIR would break.
        short = None if len(tempfile.gettempdir()) < 20 else "/tmp"
        self._folder = tempfile.mkdtemp(prefix="ray", dir=short)
        self._address: str | None = None
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        arguments = json.dumps([self._folder, head, options])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tunestream.workers.ray.node", arguments],
            env=os.environ | _LOOPBACK_ENV,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            process_group=0,
        )

    def address(self) -> str:
        """The head's address, once this node is up."""
        if self._address is None and self._process.stdout:
            self._address = self._process.stdout.readline().strip()
        if not self._address:
            self._process.wait()
            self._log.seek(0)
            raise TunestreamError(f"Ray did not start:\n{self._log.read()[-3000:]}")
        return self._address

    def close(self) -> None:
        """Kill the node and all of its processes."""
        if self._log.closed:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=30)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module. A connection that the user's program has made is used, and left open."""
    ray = import_extra("ray", "ray", "Running on Ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            if address == "local":
                stack.enter_context(temporary_token())
                node = LoopbackNode(num_cpus=resources.usable_cores(), num_gpus=len(resources.visible_gpus()))
                address = stack.enter_context(closing(node)).address()
            if address != "auto" and _reachable_host(address) in ("127.0.0.1", "localhost", "::1"):
                # Ray read the variable in _LOOPBACK_ENV on import, and would swap the host for a public one.
                stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.callback(ray.shutdown)
            _connect(ray, address)
        yield ray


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
