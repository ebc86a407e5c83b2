"""The presets of the Restyle node, and what its two dials do to them."""

from dataclasses import dataclass, replace

NEGATIVE_PROMPT = "lowres, low quality, worst quality, deformed, noisy, blurry"


@dataclass(frozen=True)
class Recipe:
    # The official script's numbers.
    steps: int = 50
    iterations: int = 1
    first_guess: str = "paper"
    regularise: bool = True
    cfg: float = 5.0
    style_weight: float = 1.2
    global_weight: float = 0.2
    tile_strength: float = 0.4
    guidance: float = 0.1  # only where CSD is connected
    view: str = "centre"
    # Ours, and so off in the paper.
    tile_end: float = 1.0
    strokes: float = 0.0
    spare_outlines: float = 1.0
    palette: float = 0.0
    detail: float = 0.0

    def dialled(self, style: float, structure: float) -> "Recipe":
        """Neither dial touches the inversion."""
        return replace(
            self,
            style_weight=self.style_weight * style,
            guidance=self.guidance * style,
            strokes=self.strokes * style,
            palette=self.palette * min(style, 1),
            global_weight=self.global_weight * structure,
            tile_strength=self.tile_strength * structure,
            spare_outlines=self.spare_outlines * structure,
            detail=self.detail * min(structure, 1),
        )


PRESETS = {
    "default": Recipe(
        steps=20,
        iterations=0,
        first_guess="extrapolated",
        regularise=False,
        view="whole",
        tile_end=0.6,
        strokes=1.0,
        palette=1.0,
        detail=1.0,
    ),
    "paper": Recipe(),
}
