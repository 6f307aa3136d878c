"""Draws docs/pictures/mean-of-means.png. Run it with matplotlib installed."""

from pathlib import Path

from matplotlib.figure import Figure

RANKS = [(1.0, 100), (3.0, 300)]
"""Each rank's mean loss and its number of tokens."""
COLOURS = ["#9ecae1", "#fdd0a2"]


def draw(ax, title, weights, colour):
    """One bar for each rank, as wide as its weight, so that the weighted mean is their average height."""
    shares = [weight / sum(weights) for weight in weights]
    left = 0.0
    for rank, ((loss, tokens), share) in enumerate(zip(RANKS, shares, strict=True)):
        ax.bar(left, loss, share, align="edge", color=COLOURS[rank], edgecolor="white")
        ax.text(left + share / 2, 0.5, f"rank {rank}\n{tokens} tokens", ha="center", va="center")
        left += share
    mean = sum(loss * share for (loss, _), share in zip(RANKS, shares, strict=True))
    ax.axhline(mean, color=colour, linewidth=2)
    ax.text(0.02, mean + 0.07, f"{mean:g}", color=colour, fontsize=14, fontweight="bold")
    ax.set(title=title, xlim=(0, 1), xticks=[], yticks=[0, 1, 2, 3])
    ax.spines[["top", "right"]].set_visible(False)


figure = Figure(figsize=(8, 2.8), layout="constrained")
wrong, right = figure.subplots(1, 2, sharey=True)
draw(wrong, "A mean of means: each rank weighs alike", [1] * len(RANKS), "#b2182b")
draw(right, "The mean: each token weighs alike", [tokens for _, tokens in RANKS], "#1b6ca8")
wrong.set_ylabel("loss")
figure.savefig(Path(__file__).parents[2] / "docs" / "pictures" / "mean-of-means.png", dpi=100)
