"""`--config=NAME` and `--config.field=value`, in any order and with short errors."""

import importlib
import runpy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from piven_jax.errors import UserError, unknown

_PREFIX = "--config."
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    tuple: "a list such as 1,2",
}


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The ordinary flags, and the text given for each config field."""
    ordinary, overrides, remaining = [], {}, list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(_PREFIX):
            ordinary.append(argument)
            continue
        name, equals, text = argument.removeprefix(_PREFIX).partition("=")
        if not equals:
            text = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "true"
        overrides[name] = text
    return ordinary, overrides


def load_config(name: str, families: Sequence[str]) -> ConfigDict:
    """`family:variant` is a packaged `get_config(variant)`; `file.py[:variant]` is the user's."""
    file, suffix, rest = name.partition(".py")
    if suffix and rest[:1] in ("", ":"):
        path, variant = Path(file + suffix), rest[1:]
        if not path.is_file():
            raise UserError(f"There is no config file {path}. Check the path of --config.")
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise UserError(f"{path} must define get_config(), which returns a ConfigDict.")
    else:
        family, _, variant = name.lower().partition(":")
        if family not in families:
            known = ", ".join(f"{family}:NAME" for family in families)
            raise UserError(f"Unknown config {name!r}. This command takes {known} or a .py file.")
        get_config = importlib.import_module(f"piven_jax.configs.{family}").get_config
    config = get_config(variant) if variant else get_config()
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {name} must return a ConfigDict.")
    return config


def _item(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return text.strip("'\"")


def _parse(name: str, text: str, kind: type) -> Any:
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        if kind in (tuple, list):
            items = (item.strip() for item in text.strip("()[] ").split(","))
            return kind(_item(item) for item in items if item)
        return kind(text) if kind in (int, float, str) else _item(text)
    except (KeyError, ValueError):
        raise UserError(f"{_PREFIX}{name} takes {_EXPECTED[kind]}, not {text!r}.") from None


def _fields(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, ConfigDict, str]]:
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield prefix + key, config, key


def apply_overrides(config: ConfigDict, overrides: Mapping[str, str]) -> ConfigDict:
    """Sets each field from its text. `loss` takes new names, which the method checks later."""
    fields = {name: (section, key) for name, section, key in _fields(config)}
    for name, text in overrides.items():
        section_name, _, key = name.partition(".")
        if name in fields:
            section, key = fields[name]
            section[key] = _parse(name, text, section.get_type(key))
        elif section_name == "loss" and key.isidentifier() and "loss" in config:
            with config.loss.unlocked():
                config.loss[key] = _parse(name, text, float)
        else:
            choices = [field for field in fields if not field.startswith("tuned.")]
            if "loss" in config:
                choices += ["loss.beta", "loss.coverage_weight", "loss.softness"]
            raise unknown("config field", name, dict.fromkeys(choices))
    return config
