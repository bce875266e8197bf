import pytest
from report_studies import fine_tuned


@pytest.fixture(scope="session")
def study(tmp_path_factory, model_folder):
    """A whole study of a tiny model on two sources. Shared: copy its folder before changing it."""
    return fine_tuned(tmp_path_factory.mktemp("study"), model_folder, budget="4x", confirm=1)
