"""Makes one kind of call again and again, with Ctrl-C a step further into it each time.

Run it with a Redis URL and the call's name. It prints how many points it interrupted the call at.
"""

import gc
import itertools
import sys

import pyarrow as pa

from stokehold import Client


def is_interrupted(call, point, errors):
    """Python acts on a signal as a function starts, or as a built-in one returns."""
    points = itertools.count()

    def interrupt(frame, event, argument):
        # Python drops what a weak reference's callback raises, in any program.
        in_callback = frame.f_code.co_filename.endswith(("weakref.py", "_weakrefset.py"))
        if event in {"call", "c_return"} and not in_callback and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
        sys.setprofile(None)
    except errors:
        return True
    return False


def main(url, name):
    client, errors = Client(url), KeyboardInterrupt
    if name == "first":
        # It starts the client's thread, and `Thread.start` itself can turn Ctrl-C into a RuntimeError.
        call, errors = client.jobs, (KeyboardInterrupt, RuntimeError)
    else:
        job, table = client.generate("quick", "one two"), pa.table({"text": ["one"]})
        call = {
            "submit": lambda: client.generate("quick", "one two"),
            "result": job.result,
            "stream": lambda: list(job.stream()),
            "map": lambda: client.map(table, model="quick", task="embed", progress=False),
        }[name]
        call()  # so that it has imported what it needs
    gc.disable()  # or other objects' finalizers would run within the call
    print(next(point for point in itertools.count() if not is_interrupted(call, point, errors)))
    assert client.generate("quick", "still here").result().text == " still here"


if __name__ == "__main__":
    main(*sys.argv[1:])
