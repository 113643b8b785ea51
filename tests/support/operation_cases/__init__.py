"""Every operation at ragged sizes, for any back end: `case.run(Operands(backend)).check()`."""

from support.operation_cases import attention, products, recurrent, rows, sampling
from support.operation_cases.case import CASES

__all__ = ["CASES", "attention", "products", "recurrent", "rows", "sampling"]
