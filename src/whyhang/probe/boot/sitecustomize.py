"""Starts whyhang's probe, then runs the sitecustomize that this file hides.

Every Python that the job starts reads this file, however old, so it keeps to plain syntax.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_whyhang_probe"
_OLDEST_PYTHON = (3, 10)


def _start_probe() -> None:
    folder = os.environ.get("WHYHANG_JOURNAL")
    if not folder or sys.version_info < _OLDEST_PYTHON or _PACKAGE in sys.modules:
        return
    package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(_HERE)]
    __import__(_PACKAGE + ".imports").imports.watch(folder)


def _run_hidden_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    ours = [(at, entry) for at, entry in enumerate(sys.path) if os.path.abspath(entry) == _HERE]
    for at, _ in reversed(ours):
        del sys.path[at]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
        # Launchers that build PYTHONPATH from sys.path must still pass the probe on.
        for at, entry in ours:
            sys.path.insert(at, entry)


try:
    _start_probe()
finally:
    _run_hidden_sitecustomize()
