import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, one to a core, and must not reach the Hub's usage counters.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# Importing torch and transformers makes a million objects, which every collection would walk again.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


# A shell starts its background jobs with Ctrl-C ignored, and the tests that send it would wait forever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _no_test_touches_the_users_cache(tmp_path_factory):
    os.environ["TUNESTREAM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TUNESTREAM_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def tokenizer():
    """Shared by every test: copy it before changing it."""
    from tiny import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("llama"))
