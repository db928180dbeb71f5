"""Durations, in Slurm's formats and in the `90m` and `4h` style."""

import re

_UNITS = re.compile(r"(?:([\d.]+)d)?(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s)?", re.ASCII)
_SLURM = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_SECONDS = (86400, 3600, 60, 1)
_LONGEST = 60 << 32  # Slurm keeps minutes in 32 bits


def parse_duration(text: str) -> int | None:
    """Seconds, or None for no limit. As in Slurm, `30` is minutes and `45:00` is 45 minutes."""
    compact = text.lower().replace(" ", "")
    if compact in ("infinite", "unlimited", "-1"):
        return None
    if match := _SLURM.fullmatch(compact):
        days, first, second, third = match.groups()
        starts_with_hours = days is not None or third is not None
        parts = (days, first, second, third) if starts_with_hours else (None, None, first, second)
    elif compact and (match := _UNITS.fullmatch(compact)):
        parts = (match[1], match[2], match[3], match[4])
    else:
        raise ValueError(f"{text!r} is not a duration")
    seconds = sum(float(part or 0) * unit for part, unit in zip(parts, _SECONDS, strict=True))
    if seconds > _LONGEST:
        raise ValueError(f"{text!r} is longer than Slurm can count")
    return round(seconds) or None  # Slurm takes 0 for no limit


def format_duration(seconds: float) -> str:
    """In the form that Slurm reads and prints: [days-]hours:minutes:seconds."""
    days, rest = divmod(round(seconds), 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock
