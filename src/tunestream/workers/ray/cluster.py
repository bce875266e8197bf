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
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "tunestream.workers.ray.node",
                json.dumps([self._folder, head, options]),
            ],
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
def temporary_token() -> Iterator[None]:
    """A new auth token for this process and the nodes started in the block, to keep other users out."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def set_variables(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        # Ray caches both variables.
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    before = {name: os.environ.get(name) for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
    set_variables({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)})
    try:
        yield
    finally:
        set_variables(before)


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
            stack.enter_context(_preserve_loopback_address(ray, _check_reachable(address)))
            stack.callback(ray.shutdown)
            _connect(ray, address)
        yield ray


def _check_reachable(address: str) -> str | None:
    """Return the host in `address`, or fail fast: Ray would retry a wrong address for minutes."""
    if address == "auto":
        return None
    advice = 'Give the head node\'s HOST:PORT, ray://HOST:PORT, "auto" or "local".'
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise InputError(f'ray: "{redact(address)}" is no address. {advice}') from None
    except OSError as error:
        raise InputError(
            f"ray: nothing answers at {redact(address)} ({error.strerror or error}). {advice}"
        ) from None
    return parts.hostname


@contextmanager
def _preserve_loopback_address(ray: Any, host: str | None) -> Iterator[None]:
    # Ray read the variable in _LOOPBACK_ENV on import, and would swap the host for a public address.
    constants = ray._private.ray_constants
    before = constants.ENABLE_RAY_CLUSTER
    constants.ENABLE_RAY_CLUSTER = before and host not in ("127.0.0.1", "localhost", "::1")
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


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
