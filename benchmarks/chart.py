"""Bars of each runtime's speed relative to stock ORT."""

from collections.abc import Mapping
from pathlib import Path

COLOURS = {"ours": "#0b6bcb", "OpenVINO": "#e8a33d", "MNN": "#5aa86c", "PyTorch": "#9aa0a6"}
Rows = Mapping[str, Mapping[str, float]]  # seconds, by the row's name and the runtime


def draw(panels: Mapping[str, Rows], path: Path) -> None:
    """Draw a panel for each title. They all have the same rows."""
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9}
    figure, (axes,) = plt.subplots(
        1,
        len(panels),
        figsize=(9, 6),
        sharey=True,
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    for panel, (title, rows) in zip(axes, panels.items(), strict=True):
        names = [name for name in COLOURS if any(name in times for times in rows.values())]
        height = 0.8 / len(names)
        for place, name in enumerate(names):
            ratios = [times["ORT"] / times[name] if name in times else 0 for times in rows.values()]
            offset = (place - (len(names) - 1) / 2) * height
            positions = [row + offset for row in range(len(rows))]
            label = "ort-recurrent" if name == "ours" else name
            bars = panel.barh(positions, ratios, height, color=COLOURS[name], label=label)
            texts = [f"{ratio:.1f}" if ratio else "fails" for ratio in ratios]
            panel.bar_label(bars, texts, padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_yticks(range(len(rows)), list(rows))
        panel.set(title=title, xlabel="speed relative to stock ONNX Runtime")
        panel.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, metadata={"Date": None})
    plt.close(figure)
