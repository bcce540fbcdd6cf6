"""The `piven` command without a process of its own, which would spend seconds on imports."""

import gc
import warnings
from unittest import mock

from absl import flags

from piven_jax.launch import cli


def run_piven(*arguments):
    """Runs a command to its end. If it fails, raises its `SystemExit`, which has the message."""
    thresholds = gc.get_threshold()
    try:
        with mock.patch("sys.argv", ["piven", *map(str, arguments)]), warnings.catch_warnings():
            cli.main()
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        # absl's flags are global, and the next command defines its own under the same names.
        for module, own in list(flags.FLAGS.flags_by_module_dict().items()):
            for flag in list(own) if module.startswith("piven_jax") else ():
                delattr(flags.FLAGS, flag.name)
        gc.set_threshold(*thresholds)
