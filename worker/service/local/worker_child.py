"""The process of a run's worker. It imports each part as late as it can, so that the engine loads first."""

import logging
import os
import pickle
import signal
import sys

from haloq.worker.service.engine_process import EngineProcess


def main() -> None:
    engine = EngineProcess()
    from haloq.api.wire.errors import HaloqError
    from haloq.worker.service.local.local_worker import EXIT_REFUSED
    from haloq.worker.service.logs import RESULT_LOG, start_logging
    from haloq.worker.service.supervisor import Supervisor

    start_logging()
    logging.getLogger(RESULT_LOG).setLevel(logging.WARNING)  # the output file has every result
    supervisor = Supervisor(pickle.load(sys.stdin.buffer), engine)
    supervisor.tend()
    from haloq.worker.service.dispatcher import Dispatcher

    # Nobody else can reach a run's Redis, so its tasks are plain threads, and Celery is never loaded.
    dispatcher = Dispatcher(supervisor)
    signal.signal(signal.SIGTERM, lambda *_: dispatcher.request_stop())
    try:
        dispatcher.run()
    except HaloqError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(EXIT_REFUSED)
    os._exit(0)  # the run is waiting, and tearing down modules would only take time


if __name__ == "__main__":
    main()
