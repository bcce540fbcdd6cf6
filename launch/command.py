"""What every binary shares: flags, help, short errors and the set-up of JAX.

A binary defines its flags inside `main`, since absl's are global and would collide at import.
"""

import atexit
import contextlib
import gc
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags, logging
from ml_collections import ConfigDict

from piven_jax.errors import UserError, needs_extra, unknown
from piven_jax.launch.cluster import define_cluster_flags, read_cluster, run_together
from piven_jax.launch.overrides import apply_overrides, load_config, split_overrides

FLAGS = flags.FLAGS
_ABSL_REPEAT_NOTE = ";\n    repeat this option to specify a list of values"


class _PathParser(flags.ArgumentParser):
    def parse(self, argument: str) -> Path | None:
        return Path(argument).expanduser() if argument else None


def define_path(name: str, about: str, default: str | None = None) -> None:
    """Defines a flag whose value is a Path, with `~` expanded."""
    flags.DEFINE(_PathParser(), name, default, about)


def given(*names: str) -> dict[str, Any]:
    """The values of these flags, to pass on as keywords."""
    return {name: FLAGS[name].value for name in names}


def _own_flags() -> list[flags.Flag]:
    modules = FLAGS.flags_by_module_dict().items()
    return [flag for module, own in modules if not module.startswith("absl") for flag in own]


def _help(doc: str) -> str:
    lines = [doc.strip(), "", "Flags:"]
    for flag in _own_flags():
        default = "" if flag.default in (None, "", [], False) else f" Default: {flag.default}."
        name = f"--[no]{flag.name}" if flag.boolean else f"--{flag.name}"
        about = flag.help.replace(_ABSL_REPEAT_NOTE, " May be repeated.")
        lines += [f"  {name}", flags.text_wrap(about + default, 96, " " * 6, " " * 6)]
    return "\n".join(lines)


def _parse_flags(arguments: list[str], required: Sequence[str], positional: bool) -> list[str]:
    try:
        _, *rest = FLAGS(["piven", *arguments])
    except flags.UnrecognizedFlagError as error:
        names = [f"--{flag.name}" for flag in _own_flags()]
        raise unknown("flag", f"--{error.flagname}", names) from None
    except flags.Error as error:
        raise UserError(f"{error}. See --help.") from None
    if rest and not positional:
        raise UserError(f"Unexpected argument {rest[0]!r}. Write flags as --name=value.")
    for name in required:
        if not FLAGS[name].value:
            raise UserError(f"--{name} is required. {FLAGS[name].help}")
    return rest


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _collect_garbage_less() -> None:
    """Searching the libraries' objects for cycles, mostly at exit, is a quarter of a short run."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def start_jax() -> None:
    """One CPU device for each core, and the compilation cache."""
    from piven_jax.neural import sharding

    sharding.use_all_cores()
    sharding.use_compilation_cache()
    # As under `python -m`, so that --config.method=module:name finds a module in this folder.
    sys.path.append("")


def run_command(
    doc: str | None,
    main: Callable[..., object],
    *,
    required: Sequence[str] = (),
    positional: bool = False,
    configs: Sequence[str] = (),
    default_config: str | Callable[[], str] | None = None,
) -> None:
    """Parses the flags that the caller has defined, and calls `main`.

    Args:
      doc: the top of --help.
      main: takes the config if there are `configs`, then the list of arguments if `positional`.
      required: the flags that must be given.
      positional: whether arguments that are not flags are allowed.
      configs: the packaged families that --config takes, such as "uci". If there are any, the
        command also takes --config.FIELD=VALUE.
      default_config: what --config is when it is not given, or a function of the other flags.
    """
    if configs:
        names = " or ".join(f"{family}:NAME" for family in configs)
        about = (
            f"{names}, or a .py file with get_config(). Change a field with --config.FIELD=VALUE."
        )
        flags.DEFINE_string("config", None if callable(default_config) else default_config, about)
    if {"--help", "-h", "--helpfull", "--helpshort"} & set(sys.argv[1:]):
        print(_help(doc or ""))
        return

    def parse(argv: list[str]) -> list[Any]:
        ordinary, overrides = split_overrides(argv[1:]) if configs else (argv[1:], {})
        needed = [*required, "config"] if configs and not default_config else required
        rest = _parse_flags(ordinary, needed, positional)
        if callable(default_config):
            FLAGS.config = FLAGS.config or default_config()
        config = [apply_overrides(load_config(FLAGS.config, configs), overrides)] if configs else []
        return config + ([rest] if positional else [])

    def call(arguments: list[Any]) -> None:
        if not FLAGS["verbosity"].present:
            logging.set_verbosity(logging.ERROR)
        main(*arguments)

    _collect_garbage_less()
    warnings.showwarning = _show_warning
    # A terminal may lack some of the letters in a user's table.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app.run(call, flags_parser=parse)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the space on its disk.")
    except MemoryError as error:
        sys.exit(f"Error: Out of memory. {error}".rstrip(" .") + ". Make the job smaller.")
    except KeyboardInterrupt:
        print("Interrupted. What was finished is kept.", file=sys.stderr)
        sys.exit(130)


def run_experiment(
    doc: str | None,
    experiment: str,
    *,
    configs: Sequence[str],
    default_config: str | None = None,
    several_processes: bool = False,
    options: Callable[[], dict[str, Any]] = dict,
    extra: str | None = None,
) -> None:
    """`run_command` for `run(config, workdir, **options())` in `piven_jax.experiments.EXPERIMENT`.

    With `several_processes` the command takes the flags that join a cluster. `extra` names the
    optional dependencies that the experiment imports.
    """
    define_path("workdir", "The folder for the results, such as runs/first.")
    if several_processes:
        define_cluster_flags()

    def main(config: ConfigDict) -> None:
        def work() -> None:
            start_jax()
            with needs_extra(extra) if extra else contextlib.nullcontext():
                module = importlib.import_module(f"piven_jax.experiments.{experiment}")
            module.run(config, FLAGS.workdir, **options())

        if several_processes and (cluster := read_cluster()):
            run_together(cluster, work)
        else:
            work()

    run_command(doc, main, required=["workdir"], configs=configs, default_config=default_config)
