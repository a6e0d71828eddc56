import pytest

from tests.sites.federations import Federation, write_data


@pytest.fixture
def federation():
    write_data()
    federation = Federation()
    yield federation
    for name in federation.processes:
        federation.kill(name)
