"""Recognise harmless LaTeX between dollars in the name of a method or a setting."""

import re
from collections.abc import Callable

# As in Pandoc, "$5 or $6" holds no formula.
_FORMULA = re.compile(r"(\$(?! )[\w \\{}^+\-=.,()/<>']+(?<! )\$(?!\d))", re.ASCII)
_ALLOWED_COMMANDS = {
    "mathrm",
    "mathbf",
    "mathit",
    "mathcal",
    "text",
    "frac",
    "sqrt",
    "hat",
    "bar",
    "tilde",
}


def escape_outside_formulas(name: str, escape: Callable[[str], str]) -> str:
    """Apply `escape` to all parts of the name but its harmless formulas."""
    parts = _FORMULA.split(name)
    return "".join(part if _is_safe_formula(part) else escape(part) for part in parts)


def _is_safe_formula(part: str) -> bool:
    """Return whether the text is a formula of symbols and allowed commands alone.

    Any other command might make LaTeX read or write a file.
    """
    if not _FORMULA.fullmatch(part) or "^^" in part:
        return False
    from matplotlib import mathtext  # Slow to import, and most tables have no formula.

    try:
        mathtext.MathTextParser("path").parse(part)
        for name in set(re.findall(r"\\([A-Za-z]+)", part)) - _ALLOWED_COMMANDS:
            mathtext.get_unicode_index(f"\\{name}")
    except ValueError:
        return False
    return True
