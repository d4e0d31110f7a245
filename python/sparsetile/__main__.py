"""The `sparsetile` command: the C++ program that the wheel carries."""

import os
import signal
import sys

from sparsetile._runtime import packaged_file


def main() -> None:
    program = packaged_file("sparsetile")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
