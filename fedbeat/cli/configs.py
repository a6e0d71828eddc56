"""The configs that come with fedbeat, and `fedbeat configs`."""

import argparse
from pathlib import Path

import fedbeat
from fedbeat.errors import require

# Inside the package once it is installed, and beside it in a checkout.
_PACKAGE = Path(fedbeat.__file__).parent
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find_config(name: str) -> Path:
    """Return the user's file of that name, or else a shipped one: `demo`, `configs/demo.yaml`."""
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    path = SHIPPED / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    require(path.is_file(), f"There is no config {name}. `fedbeat configs` lists the shipped ones.")
    return path


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}")
    parser.add_argument("name", nargs="?", help="Print this config. Without one, list them all.")
    name = parser.parse_args(arguments).name
    if name:
        print(find_config(name).read_text("utf-8"), end="")
        return
    for path in sorted(SHIPPED.rglob("*.yaml")):
        summary = path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{path.relative_to(SHIPPED).with_suffix('').as_posix():<36}{summary}")
