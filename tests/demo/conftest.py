import socket

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def free_port():
    def find_port():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    return find_port


@pytest.fixture(scope="session")
def extract():
    return tiny.Case("fullband", ["tf_map"]).pipeline()
