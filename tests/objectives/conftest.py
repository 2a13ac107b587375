import objective_cases as cases
import pytest
import tiny


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Wider than the student, with a soft cap, and with spare rows in its head."""
    folder = tmp_path_factory.mktemp("teacher")
    return tiny.save_model(folder, "gemma2", hidden_size=64, vocab_size=280)


@pytest.fixture
def job(llama, teacher, tmp_path):
    def job(name, **changes):
        return {"model": llama} | cases.settings_for(name, tmp_path, teacher) | changes

    return job
