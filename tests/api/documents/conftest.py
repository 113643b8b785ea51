from contextlib import closing

import pytest

from haloq.api.documents.reader import DocumentReader


@pytest.fixture(scope="session")
def reader():
    with closing(DocumentReader()) as reader:
        yield reader
