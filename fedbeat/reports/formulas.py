"""LaTeX between dollars in the name of a method or a setting, as far as it is harmless."""

import re
from collections.abc import Callable

# As in Pandoc, "$5 or $6" holds no formula.
_SPAN = re.compile(r"(\$(?! )[\w \\{}^+\-=.,()/<>']+(?<! )\$(?!\d))", re.ASCII)
_COMMANDS = {"mathrm", "mathbf", "mathit", "mathcal", "text", "frac", "sqrt", "hat", "bar", "tilde"}


def with_formulas(name: str, escape: Callable[[str], str]) -> str:
    """The name with its formulas as they are, and all else escaped."""
    return "".join(part if _is_formula(part) else escape(part) for part in _SPAN.split(name))


def _is_formula(part: str) -> bool:
    """Only symbols and a few commands pass, so that no name can make LaTeX read or write a file."""
    if not _SPAN.fullmatch(part) or "^^" in part:
        return False
    from matplotlib import mathtext  # Here, since tables without formulas need not wait for it.

    try:
        mathtext.MathTextParser("path").parse(part)
        for name in set(re.findall(r"\\([A-Za-z]+)", part)) - _COMMANDS:
            mathtext.get_unicode_index(f"\\{name}")
    except ValueError:
        return False
    return True
