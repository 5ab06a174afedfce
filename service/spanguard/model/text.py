"""Numbers and names as people read them."""


def printable(text: str) -> str:
    """Escape whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def duration(nanoseconds: float) -> str:
    for unit, size, least in (("h", 3600e9, 2), ("min", 60e9, 2), ("s", 1e9, 2), ("ms", 1e6, 10)):
        if abs(nanoseconds) >= least * size:
            return f"{nanoseconds / size:.{unit != 'ms':d}f} {unit}".replace(".0 ", " ")
    return f"{nanoseconds / 1e6:.2g} ms"


def percent(part: float, whole: float) -> str:
    """Never round a fault away: only none is 0%, and only all is 100%."""
    share = 100 * part / whole if whole else 0
    return "<1%" if 0 < share < 1 else ">99%" if 99 < share < 100 else f"{share:.0f}%"
