"""The demo model's world: one coloured shape on a plain background, and words for it."""

import random
import string
from dataclasses import dataclass

import torch

SIZE = 64
SHAPES = ("circle", "square", "triangle")
COLOURS = {
    "red": (0.86, 0.14, 0.14),
    "green": (0.14, 0.68, 0.22),
    "blue": (0.14, 0.28, 0.88),
    "yellow": (0.95, 0.86, 0.14),
    "orange": (0.96, 0.53, 0.10),
    "purple": (0.56, 0.18, 0.74),
    "cyan": (0.14, 0.80, 0.86),
    "pink": (0.96, 0.50, 0.72),
}
BACKGROUNDS = {"white": (0.94, 0.94, 0.94), "grey": (0.5, 0.5, 0.5), "black": (0.07, 0.07, 0.07)}
RADII = {"small": (9.0, 13.0), "large": (17.0, 22.0), "": (13.0, 17.0)}
OPENINGS = ("a picture of", "a photo of", "a drawing of", "draw")
WORDS = (
    *SHAPES,
    *COLOURS,
    *BACKGROUNDS,
    *("small", "large", "on", "background", "a", "an", "picture", "photo", "drawing", "of", "draw"),
)


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: str
    background: str
    size: str

    @staticmethod
    def draw(rng: random.Random) -> "Scene":
        return Scene(*(rng.choice(list(of)) for of in (SHAPES, COLOURS, BACKGROUNDS, RADII)))

    def caption(self, rng: random.Random) -> str:
        """Describes the scene with some details left out; a tenth are empty, for guidance."""
        if rng.random() < 0.1:
            return ""

        def sometimes(chance: float, text: str) -> str:
            return text if rng.random() < chance else ""

        stranger = "".join(rng.choices(string.ascii_lowercase + "!.,", k=rng.randint(1, 4)))
        parts = (
            sometimes(0.15, rng.choice(OPENINGS)),
            sometimes(0.85, rng.choice(("a", "a", "a", "an"))),
            sometimes(0.4, self.size),
            sometimes(0.95, self.colour),
            self.shape,
            sometimes(0.4, rng.choice(("on {}", "on a {} background")).format(self.background)),
            sometimes(0.1, stranger),
        )
        return " ".join(filter(None, parts))


def render(scenes: list[Scene], rng: random.Random, any_colour: float = 0.0) -> torch.Tensor:
    """Returns antialiased images in [-1, 1]; `any_colour` of the colours are random."""
    axis = torch.arange(SIZE) + 0.5
    images = []

    def paint(rgb: tuple[float, float, float]) -> torch.Tensor:
        chosen = [rng.random() for _ in rgb] if rng.random() < any_colour else rgb
        return torch.tensor(chosen).view(3, 1, 1) + rng.uniform(-0.04, 0.04)

    for scene in scenes:
        radius = rng.uniform(*RADII[scene.size])
        x = axis[None, :] - rng.uniform(radius + 3, SIZE - radius - 3)
        y = axis[:, None] - rng.uniform(radius + 3, SIZE - radius - 3)
        if scene.shape == "circle":
            distance = torch.hypot(x, y) - radius
        elif scene.shape == "square":
            distance = torch.maximum(x.abs(), y.abs()) - 0.9 * radius
        else:
            distance = torch.maximum((2 * x.abs() - y - radius) / 5**0.5, y - radius)
        cover = (0.5 - distance).clamp(0, 1)
        back, front = paint(BACKGROUNDS[scene.background]), paint(COLOURS[scene.colour])
        images.append(back + cover * (front - back))
    return torch.stack(images).clamp(0, 1) * 2 - 1
