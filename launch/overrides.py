"""`--config=NAME` and `--config.field=value`, in any order and with short errors."""

import importlib
import inspect
import runpy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from piven_jax.errors import UserError, unknown

_PREFIX = "--config."
_OPEN_SECTIONS = (
    "loss.",
    "options.",
    "tuned.",
)  # Their names depend on the method and the dataset.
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
        config = _from_file(Path(file + suffix), rest[1:])
        _check_fields(config, name, families[0])
        return config
    family, _, variant = name.lower().partition(":")
    if family not in families:
        known = ", ".join(f"{family}:NAME" for family in families)
        raise UserError(f"Unknown config {name!r}. This command takes {known} or a .py file.")
    return _packaged(family, variant)


def _packaged(family: str, variant: str = "") -> ConfigDict:
    get_config = importlib.import_module(f"piven_jax.configs.{family}").get_config
    return get_config(variant) if variant else get_config()


def _from_file(path: Path, variant: str) -> ConfigDict:
    if not path.is_file():
        raise UserError(f"There is no config file {path}. Check the path of --config.")
    get_config = runpy.run_path(str(path)).get("get_config")
    if not callable(get_config):
        raise UserError(f"{path} must define get_config(), which returns a ConfigDict.")
    arguments = [variant] if variant else []
    try:
        inspect.signature(get_config).bind(*arguments)
    except TypeError:
        takes = "no" if variant else "a"
        raise UserError(
            f"get_config() in {path} takes {takes} name. "
            f"Write --config={path}{'' if variant else ':NAME'}."
        ) from None
    config = get_config(*arguments)
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {path} must return a ConfigDict.")
    return config


def _check_fields(config: ConfigDict, name: str, family: str) -> None:
    """A file's config has the packaged one's fields: a mistyped one would be ignored."""

    def names(config: ConfigDict) -> list[str]:
        fixed = [field for field, *_ in _fields(config) if not field.startswith(_OPEN_SECTIONS)]
        return list(dict.fromkeys([*config.keys(), *fixed]))

    found, wanted = names(config), names(_packaged(family))
    if missing := [field for field in wanted if field not in found]:
        raise UserError(
            f"The config in {name} has no field {missing[0]!r}. "
            f"Start from piven_jax.configs.{family}.get_config()."
        )
    if extra := [field for field in found if field not in wanted]:
        raise unknown(f"config field in {name},", extra[0], wanted)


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
        elif section_name in ("loss", "options") and key.isidentifier() and section_name in config:
            with (section := config[section_name]).unlocked():
                section[key] = _parse(name, text, float if section_name == "loss" else object)
        else:
            choices = [field for field in fields if not field.startswith("tuned.")]
            if "loss" in config:
                choices += ["loss.beta", "loss.coverage_weight", "loss.softness"]
            raise unknown("config field", name, dict.fromkeys(choices))
    return config
