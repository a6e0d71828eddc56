"""The pip commands that install the optional parts of fedbeat."""

from importlib.metadata import requires


def install_command(extra: str) -> str:
    """Return the pip command that installs the packages of one extra, such as `onnx`.

    The command names those packages and not fedbeat, which no package index has.
    """
    requirements = (line.partition(";") for line in requires("fedbeat") or ())
    packages = [package.strip() for package, _, marker in requirements if extra in marker]
    return "pip install " + " ".join(f'"{package}"' for package in packages)
