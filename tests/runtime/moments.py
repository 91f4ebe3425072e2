"""Stands in for a signal that arrives at each place in Braze where Python could run its handler."""

import itertools
import sys
import threading
from contextlib import suppress
from pathlib import Path

import braze

_PLACES = str(Path(braze.__file__).parent), threading.__file__


def ctrl_c():
    raise KeyboardInterrupt


def at_every_moment(work, disturb, check=lambda: None):
    """Do `work` again and again, each time with `disturb` at the next such place, and `check` afterwards."""

    def count_down(frame, event, _):
        nonlocal left
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(_PLACES):
            left -= 1
            if left == -1:
                disturb()

    def report_unless_ctrl_c(event):
        """Python drops what is raised in a finaliser."""
        if event.exc_type is not KeyboardInterrupt:
            report(event)

    report, sys.unraisablehook = sys.unraisablehook, report_unless_ctrl_c
    try:
        for moment in itertools.count():
            left = moment
            with suppress(KeyboardInterrupt):
                try:
                    sys.setprofile(count_down)
                    work()
                finally:
                    sys.setprofile(None)
            check()
            if left >= 0:
                assert moment, "the work never entered Braze"
                return
    finally:
        sys.unraisablehook = report
