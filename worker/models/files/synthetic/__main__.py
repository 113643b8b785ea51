"""python -m haloq.worker.models.files.synthetic ARCHITECTURE FILE"""

import runpy

runpy.run_module("haloq.worker.tools.synthetic", run_name="__main__")
