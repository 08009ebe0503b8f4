"""The child process that holds one model."""

import gc
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future

from simonlm import logs
from simonlm.engine import machine
from simonlm.errors import SimonError
from simonlm.worker.ipc import EXIT_SECONDS, ParentConnection
from simonlm.worker.messages import LoadRequest, PrefillHint, Submit, ThreadShare
from simonlm.worker.opening import AnyRunner, load_runner
from simonlm.worker.sandbox import ProcessSandbox

log = logging.getLogger("simonlm.worker")


def main() -> None:
    parent = ParentConnection()
    load: LoadRequest | None = parent.receive()
    if load is None:
        return
    logs.configure(load.settings.log_level, load.settings.log_json)
    opened: Future[AnyRunner] = Future()
    threading.Thread(target=_listen, args=(parent, opened), daemon=True).start()
    try:
        runner, loaded = load_runner(load, parent.send, ProcessSandbox())
    except SimonError as error:
        parent.send(error)
        return
    opened.set_result(runner)
    parent.send(loaded)
    # After each decode the engine waits this long for a thread that is preparing a request.
    sys.setswitchinterval(0.001)
    gc.freeze()  # A full collection holds the GIL, so it should skip what the load made.
    runner.run()


def _listen(parent: ParentConnection, opened: Future[AnyRunner]) -> None:
    # Until the model is loaded, the server sends nothing but shares of the cores.
    while (message := parent.receive()) is not None and not opened.done():
        machine.core_share.parts = message.parts
    if not opened.done():
        os._exit(0)  # The server has gone, and a load has nothing to save.
    runner = opened.result()
    while message is not None:
        if isinstance(message, Submit):
            runner.submit(message.job, message.request)
        elif isinstance(message, PrefillHint):
            runner.prefill_when_idle(message.request)
        elif isinstance(message, ThreadShare):
            runner.share(message)
        else:
            runner.cancel(message.job)
        message = parent.receive()
    # With the server gone, no one else would end an engine that hangs.
    signal.setitimer(signal.ITIMER_REAL, EXIT_SECONDS + 1)
    runner.stop()


if __name__ == "__main__":
    try:
        main()
    except Exception:
        log.exception("the engine failed")
        os._exit(1)
    os._exit(0)  # Without waiting for threads that are still preparing requests.
