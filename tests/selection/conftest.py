import pytest
from fake_machine import Compiler, FakeMachine


@pytest.fixture(scope="session")
def compile_library(tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def fake(tmp_path, compile_library):
    # The space shows that every path is quoted.
    return FakeMachine(tmp_path / "a machine", compile_library)


@pytest.fixture
def bare(fake):
    """A made-up machine whose Python has warp_rnnt and nothing else."""
    fake.use_empty_environment()
    return fake
