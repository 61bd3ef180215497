"""R as a peer, in a process of its own."""

import subprocess
import time
from contextlib import contextmanager
from pathlib import Path


class RSession:
    """A process that runs serve.R, and times its own fits."""

    def __init__(self, process):
        self._process = process
        self._seconds = 0.0

    def fit(self, name):
        print(name, file=self._process.stdin, flush=True)
        *slope, seconds = map(float, self._process.stdout.readline().split())
        self._seconds += seconds
        return slope

    def clock(self):
        """The CPU time of this process and of R's fits together."""
        return time.process_time() + self._seconds


@contextmanager
def r_session(script, *data_files):
    """Yield a session with the fits that the R file beside this `script` defines."""
    command = ["Rscript", Path(__file__).with_name("serve.R"), Path(script).with_suffix(".R"), *data_files]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield RSession(process)
