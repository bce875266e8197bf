"""Compare what the release wrote with what a later one writes, which may have more keys at any depth."""


def missing(released, now, place=""):
    """The places where `now` lacks something of `released`, or differs from it. `...` matches any value."""
    if isinstance(released, dict) and isinstance(now, dict):
        return [
            fault
            for key, value in released.items()
            for fault in (missing(value, now[key], f"{place}.{key}") if key in now else [f"{place}.{key}"])
        ]
    if isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        pairs = enumerate(zip(released, now, strict=True))
        return [fault for index, pair in pairs for fault in missing(*pair, f"{place}[{index}]")]
    return [] if released is ... or released == now else [f"{place}: was {released!r}, is {now!r}"]
