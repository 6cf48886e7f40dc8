"""Lists every model that `auto` may try. All of the backbones are under the Apache 2.0 licence."""

import math
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

MAX_TINY_SIDE = 64  # pixels. On images this small, a network trained from scratch can win.


class Backbone(NamedTuple):
    """Names pretrained weights, and holds what is known about them before they are downloaded."""

    name: str
    # The cost of one image, relative to DINOv2-small's. It only stands in until one is measured.
    cost: float = 1
    side_multiple: int = 32  # An image's height and width are multiples of this.
    learning_rate: float = 2e-3  # for fine-tuning
    blocks: int | None = None  # the number of blocks, if they all cost the same
    megabytes: float = math.inf  # the int8 export's size, with the bank for `decision.unfamiliar`
    head_width: int = 0  # the most weights that its heads have for each output
    has_tokens: bool = True  # False if it can only have a linear head

    def export_megabytes(self, outputs: int) -> float:
        """Estimates the size of the int8 export, including a head with that many outputs."""
        return self.megabytes + outputs * (self.head_width + 100) / 1e6


DINOV2_SMALL = Backbone("facebook/dinov2-small", 1, 14, 1.5e-4, 12, 24.6, 26 * 384)
DINOV2_BASE = Backbone("facebook/dinov2-base", 3.1, 14, 5e-5, 12, 91.2, 26 * 768)
MOBILENET_LARGE = Backbone(
    "timm/mobilenetv3_large_100.ra_in1k",
    cost=0.15,
    learning_rate=1e-3,
    megabytes=4.75,
    head_width=1280,
)
MOBILENET_SMALL = MOBILENET_LARGE._replace(
    name="timm/mobilenetv3_small_100.lamb_in1k", cost=0.07, megabytes=2.15, head_width=1024
)
BACKBONES = (DINOV2_SMALL, DINOV2_BASE, MOBILENET_LARGE, MOBILENET_SMALL)


class SizedBackbone(NamedTuple):
    """Names a backbone at one image size."""

    backbone: Backbone
    side: int  # The resized images have the area of a square with this side.

    @property
    def cost(self) -> float:
        return self.backbone.cost * (self.side / 224) ** 2


# `head` is fitted outside any run. Every other method is an ordinary run with held-out images.
Method = Literal["head", "head_run", "finetune", "scratch", "student"]


class Candidate(NamedTuple):
    """Describes one model to train."""

    method: Method
    backbone: str  # the name of the weights, or "" for `scratch`
    side: int
    examples: int  # how many of the training images are used
    is_padded: bool = False  # True if the images keep their aspect ratios
    is_balanced: bool = False  # True if the classes are weighted by their rarity
    train_blocks: int | None = None  # how many of the last blocks are trained; None means all
    images_seen: int = 0  # the length of the training

    @property
    def features(self) -> str:
        """Names the frozen features that the candidate starts from."""
        return f"{self.backbone} at {self.side}{', padded' if self.is_padded else ''}"

    def on(self, sized: SizedBackbone) -> "Candidate":
        return self._replace(backbone=sized.backbone.name, side=sized.side)


Trained = tuple[SizedBackbone, int | None]  # a backbone, and its `train_blocks`


class Menu(NamedTuple):
    """Holds the backbones and sizes that suit one request. Each list has the best entry first."""

    first_heads: list[SizedBackbone]  # One of these gives the first model.
    stronger_heads: list[SizedBackbone]  # These are tried on a sample.
    finetunes: list[Trained]
    students: list[Trained]  # If there are any, the heads only serve as teachers.
    tries_scratch: bool

    @property
    def sized_backbones(self) -> list[SizedBackbone]:
        trained = [sized for sized, _ in (*self.finetunes, *self.students)]
        return [*self.first_heads, *self.stronger_heads, *trained]

    def sized_backbone_of(self, candidate: Candidate) -> SizedBackbone:
        (backbone,) = {
            v.backbone for v in self.sized_backbones if v.backbone.name == candidate.backbone
        }
        return SizedBackbone(backbone, candidate.side)

    def without(self, names: Collection[str]) -> "Menu":
        """Returns the menu without the backbones of those names."""
        return self._changed(lambda sized: None if sized.backbone.name in names else sized)

    def at_side(self, side: int) -> "Menu":
        """Returns the menu with one image size for all."""
        return self._changed(lambda sized: sized._replace(side=side))

    def _changed(self, change: Callable[[SizedBackbone], SizedBackbone | None]) -> "Menu":
        def heads(entries: list[SizedBackbone]) -> list[SizedBackbone]:
            return list(dict.fromkeys(filter(None, map(change, entries))))

        def runs(entries: list[Trained]) -> list[Trained]:
            changed = [(change(sized), blocks) for sized, blocks in entries]
            return list(dict.fromkeys((sized, blocks) for sized, blocks in changed if sized))

        first = heads(self.first_heads)
        stronger = [sized for sized in heads(self.stronger_heads) if sized not in first]
        return Menu(first, stronger, runs(self.finetunes), runs(self.students), self.tries_scratch)


SCRATCH_ONLY = Menu([], [], [], [], tries_scratch=True)


def default_menu(image_side: float, outputs: int, max_megabytes: float) -> Menu:
    """Returns the candidates for images of that typical side, within the limit on size."""

    def fits(backbone: Backbone) -> bool:
        return backbone.export_megabytes(outputs) <= max_megabytes

    is_tiny = image_side <= MAX_TINY_SIDE
    sides = (112,) if is_tiny else (224, 168, 140)
    first_heads = [SizedBackbone(DINOV2_SMALL, side) for side in sides]
    if not fits(DINOV2_SMALL):
        student = MOBILENET_LARGE if fits(MOBILENET_LARGE) else MOBILENET_SMALL
        options = ((224, None), (224, 4), (160, 4), (128, 4))
        students = [(SizedBackbone(student, side), blocks) for side, blocks in options]
        return Menu(first_heads, [], [], students, tries_scratch=False)
    larger_sides = [side for side in (224, 336) if sides[0] < side <= max(224, 1.25 * image_side)]
    stronger = [SizedBackbone(DINOV2_SMALL, side) for side in larger_sides[:1]]
    finetunes = [
        (SizedBackbone(DINOV2_SMALL, side), blocks) for side, blocks in _finetunes(image_side)
    ]
    if fits(DINOV2_BASE):
        stronger = [*(SizedBackbone(DINOV2_BASE, side) for side in sides[:2]), *stronger]
        finetunes.insert(0, (finetunes[0][0]._replace(backbone=DINOV2_BASE), None))
    first_heads.append(SizedBackbone(MOBILENET_LARGE, 128 if is_tiny else 224))
    return Menu(first_heads, stronger, finetunes, [], tries_scratch=is_tiny)


def menu_of(backbone: Backbone, side: int) -> Menu:
    """Returns the candidates for the user's own backbone, whose usual image size is `side`."""
    choices = [SizedBackbone(backbone, round(side * scale)) for scale in (1, 0.75, 0.5)]
    finetunes: list[Trained] = [(sized, None) for sized in choices]
    if (backbone.blocks or 0) > 4:
        finetunes.append((choices[-1], 4))
    return Menu(choices, [], finetunes, [], tries_scratch=False)


def _finetunes(image_side: float) -> list[tuple[int, int | None]]:
    """Returns the sides and `train_blocks` at which DINOv2-small may be fine-tuned."""
    if image_side <= 128:
        return [(112, None), (112, 4)]
    return [(224, None), (224, 4), (168, 4), (112, 4)]
