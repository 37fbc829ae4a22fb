"""The figures of all runs, as a table and as a plot."""

import statistics
from pathlib import Path


class Report:
    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._figures: dict[str, list[list[float]]] = {}

    def add(self, label: str, column: int, value: float) -> None:
        self._figures.setdefault(label, [[] for _ in self._names])[column].append(value)

    def table(self) -> str:
        """Each cell has the median, and in brackets the range."""
        ratios = self._ratios()
        head = [*self._names, *["Ratio"] * bool(ratios)]
        lines = [f"| | {' | '.join(head)} |", f"|---|{'---:|' * len(head)}"]
        for label, columns in self._figures.items():
            cells = [
                f"{_short(statistics.median(c))} ({_short(min(c))} to {_short(max(c))})"
                for c in columns
            ]
            cells += [f"{ratios[label]:.2f}" if label in ratios else ""] * bool(ratios)
            lines.append(f"| {label} | {' | '.join(cells)} |")
        return "\n".join(lines)

    def draw(self, file: Path) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        ratios, figure = self._ratios(), Figure((8, 4.4), layout="constrained")
        axes = figure.subplots()
        colours = ["#2a7ab0" if ratio >= 1 else "#c4502b" for ratio in ratios.values()]
        labels = [label.rpartition(" (")[0] for label in ratios]
        bars = axes.barh(labels, [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios.values()], padding=3)
        axes.set(xscale="log", xlim=(min(0.5, *ratios.values()) * 0.8, max(ratios.values()) * 1.6))
        ticks = [t for t in (0.5, 1, 2, 5, 10, 20, 50, 100) if t < axes.get_xlim()[1]]
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xlabel(f"{self._names[0]} divided by {self._names[1]}, with NVML mocked")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
            figure.savefig(file, metadata={"Date": None})

    def _ratios(self) -> dict[str, float]:
        """Of two plugins, the first's figure divided by the second's."""
        medians = {label: [*map(statistics.median, c)] for label, c in self._figures.items()}
        return {label: m[0] / m[1] for label, m in medians.items() if len(m) == 2 and all(m)}


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
