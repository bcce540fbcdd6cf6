"""The package as it is installed, and the examples and links of its manual."""

import functools
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import piven_jax

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_example(page, containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    [code] = [block for block in blocks if containing in block]
    names = {}
    exec(code, names)
    return names


def in_a_new_process(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


def test_the_readme_trains_the_head_in_a_users_own_model():
    names = run_example("README.md", "PivenHead")
    (lower, upper, point), y = map(np.asarray, names["interval"]), np.asarray(names["y"])
    assert np.mean((lower <= y) & (y <= upper)) > 0.9
    # The noise alone needs 2 * 1.96 * 0.2 = 0.78, and the bounds start 6 apart.
    assert 0.6 < np.mean(upper - lower) < 1.1
    assert np.sqrt(np.mean((point - y) ** 2)) < 0.27


def test_the_readme_fits_a_table():
    names = run_example("README.md", "PivenRegressor()")
    y = names["y"][400:]
    assert np.mean((names["lower"] <= y) & (y <= names["upper"])) > 0.85
    assert np.mean(names["upper"] - names["lower"]) < np.ptp(np.quantile(y, [0.025, 0.975]))


def test_the_api_page_sweeps_alpha():
    widths = run_example("docs/reference/api.md", "fit_ensembles")["widths"]
    assert widths[0] > widths[1] > 0


def test_the_api_page_lists_the_public_names():
    public = (ROOT / "docs/reference/api.md").read_text().split("## Environment")[0]
    cells = " ".join(re.findall(r"^\| (.*?) \|", public, re.MULTILINE))
    names = re.findall(r"`([\w.]+)", cells)
    for name in names:
        assert callable(functools.reduce(getattr, name.split("."), piven_jax))
    assert {name.split(".")[0] for name in names} == set(piven_jax.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


def test_importing_the_package_imports_no_library():
    code = "import sys, piven_jax; print(*{name.split('.')[0] for name in sys.modules})"
    assert not {"jax", "numpy", "absl", "sklearn"} & set(in_a_new_process(code).stdout.split())


def test_the_public_names_start_nothing_and_need_no_extra():
    in_a_new_process("""
import sys, jax
from absl import flags
from jax._src import xla_bridge
settings = dict(jax.config.values)
from piven_jax import *
assert not xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in settings.items())
assert not [name for name in flags.FLAGS.flags_by_module_dict() if "piven_jax" in name]
assert not {"grain", "tensorflow_datasets", "huggingface_hub", "safetensors"} & set(sys.modules)
""")


def test_every_folder_of_code_goes_into_the_wheel():
    folders = [path.parent for path in (ROOT / "piven_jax").rglob("*.py")]
    found = {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    linked = {"piven_jax.configs", "piven_jax.launch"}
    assert found | linked == set(PROJECT["tool"]["setuptools"]["packages"])


def test_the_lock_satisfies_every_dependency():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    pinned = {
        canonicalize_name(pin.name): next(iter(pin.specifier)).version
        for pin in pins
        if pin.marker is None or pin.marker.evaluate()
    }
    project = PROJECT["project"]
    extras = project["optional-dependencies"]
    for wanted in map(Requirement, project["dependencies"] + extras["images"] + extras["dev"]):
        if wanted.name != project["name"]:
            assert pinned[canonicalize_name(wanted.name)] in wanted.specifier


def test_the_command_gives_its_version(piven):
    assert piven("--version").stdout.split() == ["piven-jax", metadata.version("piven-jax")]
