"""Runs `classifier train` as a script, which also accepts `--mode` and Model Garden's flags.

Usage: `python classifier/train.py --config x.yaml`.
"""

import importlib.util
import os
import sys

if __name__ == "__main__":
    package = os.path.dirname(os.path.realpath(__file__))
    root = os.path.dirname(package)
    # Python puts the script's folder first on sys.path. There, the subpackages `data` and `models`
    # would shadow a user's own modules with those names.
    sys.path[:] = [root, *(path for path in sys.path if os.path.realpath(path) != package)]

    venv = os.path.join(root, ".venv")
    if importlib.util.find_spec("tf_keras") is None:
        python = os.path.join(venv, "bin", "python")
        if os.path.exists(python) and os.path.realpath(sys.prefix) != os.path.realpath(venv):
            os.execv(python, [python, *sys.argv])
        sys.exit(f"error: classifier is not installed yet. Run {root}/run.sh --help once.")

    from classifier.cli import run_script

    run_script()
