"""Runs the bundled `pinfold` command."""

import os
import signal
import sys
from typing import NoReturn

from ._sandbox import EXECUTABLE_DIRECTORY


def main() -> NoReturn:
    # Python ignores these signals, and the command would inherit that.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    os.execv(os.path.join(EXECUTABLE_DIRECTORY, "pinfold"), ["pinfold", *sys.argv[1:]])


if __name__ == "__main__":
    main()
