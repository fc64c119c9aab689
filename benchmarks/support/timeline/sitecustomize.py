"""On PYTHONPATH, this has every Python process note where its threads are, in the folder TIMELINE_FOLDER."""

import json
import os
import sys
import threading
import time

_SECONDS = 0.03


def _frames(frame):
    while frame:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back


def _sample():
    with open(os.path.join(os.environ["TIMELINE_FOLDER"], f"{os.getpid()}.jsonl"), "w", buffering=1) as file:
        print(json.dumps(sys.orig_argv), file=file)
        while True:
            threads = sys._current_frames()
            del threads[threading.get_ident()]
            stacks = {thread: [*_frames(frame)][::-1] for thread, frame in threads.items()}
            del threads  # which would keep their local variables alive
            print(json.dumps([time.time(), stacks]), file=file)
            time.sleep(_SECONDS)


def _begin():
    threading.Thread(target=_sample, daemon=True).start()


_begin()
os.register_at_fork(after_in_child=_begin)
