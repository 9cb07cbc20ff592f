"""A child process that runs the jobs on its standard input, one at a time."""

import faulthandler
import os
import pickle
import pkgutil
import sys
import threading
import time
import traceback

from benchmarks.corpus import Unavailable


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not be taken for a reply
    faulthandler.enable()
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    while sys.stdin.buffer.peek(1):
        job, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = "done", pkgutil.resolve_name(job)(*arguments)
        except Unavailable as reason:
            reply = "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            reply = "FAILED", f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


def _end_with(parent: int) -> None:
    """Ends this process when its parent is gone, or a job that never returns would hold the GPU for ever."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    main()
