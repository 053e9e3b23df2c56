"""Amounts as people read them."""


def size(count: float) -> str:
    power = next((power for power in range(5) if count < 1000 ** (power + 1)), 5)
    return f"{count / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
