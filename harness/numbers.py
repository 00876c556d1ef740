"""Numbers as reports and evals word them."""


def percent(share: float, decimals: int = 0) -> str:
    """A share that is never rounded to none or all, since "100% kept" reads as "nothing lost"."""
    if share == 1:
        return "100%"
    step = 0.01 / 10**decimals
    text = f"{share:.{decimals}%}"
    if share > 0 and text == f"{0:.{decimals}%}":
        return f"<{step:.{decimals}%}"
    if share < 1 and text == f"{1:.{decimals}%}":
        return f">{1 - step:.{decimals}%}"
    return text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
