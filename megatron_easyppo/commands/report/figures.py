"""What all figures share: their style, the experiments' colours, and their embedding in the page."""

import base64
import io

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: dict = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a name may hold dollar signs
    "figure.constrained_layout.use": True,
}


def colour(index: int) -> str:
    shades = mpl.colormaps["tab20"]
    return mpl.colors.to_hex(shades(index % 10 * 2 + index // 10 % 2))


def new_axes(height_inches: float = 2.5) -> Axes:
    """Create a figure as wide as a phone's screen, so that its text is legible there."""
    return Figure((4.2, height_inches)).subplots()


def as_data_url(axes: Axes) -> str:
    """Return the figure that holds `axes`, as an SVG image in a data URL."""
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
