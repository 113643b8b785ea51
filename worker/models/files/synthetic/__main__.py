"""The name under which release 0.1.0 documented `python -m haloq.worker.tools.synthetic`."""

import runpy

runpy.run_module("haloq.worker.tools.synthetic", run_name="__main__")
