"""The command that writes a synthetic model."""

import argparse
import ast
import sys
from pathlib import Path
from typing import get_args

from haloq.worker.errors import ModelError
from haloq.worker.files.layouts.deepseek_dialects import Dialect
from haloq.worker.files.tensor_types import WEIGHT_TYPES
from haloq.worker.tools.synthetic.model import ARCHITECTURES, Contents, write_synthetic


def _assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=")
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(
        f"python -m {__package__}", description="Write a model with random weights."
    )
    parser.add_argument("architecture", choices=ARCHITECTURES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--preset", default="tiny", help="tiny, real, or for most families real-widths")
    parser.add_argument("--dialect", default="ds4", choices=get_args(Dialect))
    parser.add_argument("--contents", default="whole", choices=get_args(Contents))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weight-type", choices=WEIGHT_TYPES)
    for flag, example in (("--tensor-type", "'blk.2.ffn_*_exps=Q4_K'"), ("--set", "expert_count=32")):
        parser.add_argument(flag, type=_assignment, action="append", default=[], help=f"such as {example}")
    options = parser.parse_args()
    try:
        write_synthetic(
            options.file,
            options.architecture,
            options.preset,
            seed=options.seed,
            dialect=options.dialect,
            weight_type=options.weight_type,
            tensor_types=dict(options.tensor_type),
            contents=options.contents,
            **{name: ast.literal_eval(value) for name, value in options.set},
        )
    except (ModelError, OSError) as error:
        sys.exit(str(error))
    except (ArithmeticError, LookupError, TypeError, ValueError, SyntaxError) as error:
        parser.error(f"--set takes a size's name and a number or tuple: {error}")


if __name__ == "__main__":
    main()
