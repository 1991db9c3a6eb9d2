import functools

import pytest

import tiny


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(family, **changes) is the folder of a tiny checkpoint."""

    @functools.cache
    def folder(family, **changes):
        return tiny.write(tmp_path_factory.mktemp(family), family, **changes)

    return folder
