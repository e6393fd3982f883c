"""Draw the README's table of speeds as docs/speed.svg: python -m benchmarks.chart"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]
ROW = re.compile(r"^\| (.+?) \| ([\d.,]+) ms \| (.+?) ([\d.,]+) ms \|$", re.MULTILINE)


def main() -> None:
    works, ratios, labels = [], [], []
    for work, ours, peer, theirs in ROW.findall((ROOT / "README.md").read_text()):
        works.append(work.replace("`", ""))
        ratios.append(float(theirs.replace(",", "")) / float(ours.replace(",", "")))
        labels.append(f"{ratios[-1]:.1f} x {peer}")
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.3 * len(works)), layout="constrained")
    axes.bar_label(axes.barh(works, ratios, color="#2a6fb0"), labels, padding=4)
    axes.axvline(1, color="#333333", linestyle=":")
    axes.set(xlim=(0, 1.3 * max(ratios)), xlabel="Speed on one H100, where the peer's is 1")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
