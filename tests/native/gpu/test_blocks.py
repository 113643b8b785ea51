import pytest

from support.operation_cases.products import QUANTISED
from support.weight_types import check_any_blocks


@pytest.mark.parametrize("type", QUANTISED, ids=lambda type: type.name)
def test_any_block_has_the_values_that_gguf_gives_it(backend, type):
    check_any_blocks(backend("machine", True), type)
