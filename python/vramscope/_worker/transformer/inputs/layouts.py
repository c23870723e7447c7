"""How a model lays an image out, and how many tokens it makes of it, as far as its config says."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from ...subject import Inputs
from .sample import Sample, floats

#: These scale every image up or down to so many tiles along its longer side, and add the whole as one more.
_IDEFICS3_TYPES, _IDEFICS3_TILES = ("idefics3", "smolvlm"), 4
#: The most tiles that the usual processor cuts an image into, with its thumbnail.
MOST_TILES = {"internvl": 13, "aya_vision": 13, "cohere2_vision": 13, "ovis2": 13, "llama4": 17}
#: The tokens that the usual processor of Gemma 4 allows an image.
_TOKEN_BUDGET = 280


class Size(NamedTuple):
    height: int
    width: int

    def __str__(self) -> str:
        return str(self.width) if self.width == self.height else f"{self.width}x{self.height}"


def cuts_tiles(config: Any) -> bool:
    """Whether a large image becomes several of the size that the vision tower was made for."""
    return bool(
        config.model_type in (*_IDEFICS3_TYPES, *MOST_TILES, "idefics2")
        or getattr(config, "image_grid_pinpoints", None)
        or hasattr(getattr(config, "vision_config", None), "max_num_tiles")
    )


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) else value


class Layout:
    """The shapes of a model's images. `accepted` has the names that the model's `forward` takes."""

    def __init__(self, config: Any, accepted: Container[str]) -> None:
        self._config, self._accepted = config, accepted
        tower = self._tower = getattr(config, "vision_config", config)
        self._patch: int = _first(getattr(tower, "patch_size", None)) or 1
        self._channels: int = getattr(tower, "num_channels", 3)
        self._merge: int = getattr(tower, "spatial_merge_size", getattr(config, "spatial_merge_size", 1))
        self._merge *= getattr(tower, "pooling_kernel_size", 1)
        #: The side of the squares that an image is made of.
        self.step = self._patch * self._merge
        #: Whether every image is scaled and padded to one number of tokens, as for Gemma 4.
        self.has_budget = "image_position_ids" in accepted
        self._is_grid = "image_grid_thw" in accepted or self.has_budget
        #: The side that the tower was made for. One that takes a list of patches has none.
        self.side: int | None = None if self._is_grid else _first(getattr(tower, "image_size", None))
        self.takes_any_size = self._is_grid or tower.model_type == "pixtral"

    def usual_tiles(self, size: Size, settings: dict[str, Any]) -> int:
        """Guess the tiles, erring on the high side. `settings` are the image processor's, if known."""
        kind = self._config.model_type
        if kind in (*_IDEFICS3_TYPES, "idefics2") and not settings.get("do_image_splitting", True):
            return 1
        if kind in _IDEFICS3_TYPES:
            splits = _IDEFICS3_TILES
            if "size" in settings and "max_image_size" in settings:
                splits = math.ceil(
                    settings["size"]["longest_edge"] / settings["max_image_size"]["longest_edge"]
                )
            tiles = splits * math.ceil(splits * min(size) / max(size))
            return tiles + (tiles > 1)
        if kind == "idefics2":
            return 5
        if getattr(self._config, "image_grid_pinpoints", None):
            return 1 + math.prod(self._tiling(size))
        if kind in MOST_TILES and size != (self.side, self.side):
            return max(MOST_TILES[kind], settings.get("max_patches", 0) + 1)
        return int(getattr(self._tower, "max_num_tiles", 1))

    def arguments(self, size: Size, tiles: int = 1) -> Inputs:
        """The arguments for one image. `size` is that of the whole, which is cut into `tiles`."""
        accepted = self._accepted
        if self._is_grid:
            rows, columns = size.height // self._patch, size.width // self._patch
            values = self._channels * getattr(self._tower, "temporal_patch_size", 1) * self._patch**2
            grid = torch.tensor([[1, rows, columns]])
            return {"pixel_values": floats(rows * columns, values), "image_grid_thw": grid}
        side = self.side if cuts_tiles(self._config) else None
        tile = (self._channels, side, side) if side else (self._channels, *size)
        if "aspect_ratio_ids" in accepted:
            return {
                "pixel_values": floats(1, 1, tiles, *tile),
                "aspect_ratio_ids": torch.tensor([[1]]),
                "aspect_ratio_mask": torch.tensor([[[1] + [0] * (tiles - 1)]]),
            }
        has_pinpoints = bool(getattr(self._config, "image_grid_pinpoints", None))
        is_nested = has_pinpoints or "pixel_attention_mask" in accepted
        arguments: Inputs = {"pixel_values": floats(1, tiles, *tile) if is_nested else floats(tiles, *tile)}
        if "pixel_attention_mask" in accepted and side:
            arguments["pixel_attention_mask"] = floats(1, tiles, side, side).long()
        if "image_sizes" in accepted and (has_pinpoints or self.takes_any_size):
            arguments["image_sizes"] = torch.tensor([size])
        if "interpolate_pos_encoding" in accepted and tile[1:] != (self.side, self.side):
            arguments["interpolate_pos_encoding"] = True
        return arguments

    def filling_budget(self, settings: dict[str, Any]) -> Inputs:
        """The arguments for an image that needs no padding, which the virtual GPU could not strip."""
        budget = settings.get("max_soft_tokens") or _TOKEN_BUDGET
        high = max(count for count in range(1, math.isqrt(budget) + 1) if budget % count == 0)
        rows, columns = high * self._merge, budget // high * self._merge
        places = [[column, row] for row in range(rows) for column in range(columns)]
        return {
            "pixel_values": floats(1, len(places), self._channels * self._patch**2),
            "image_position_ids": torch.tensor([places]),
        }

    def with_prompt(self, arguments: Inputs, token: int | None) -> Sample:
        """Add the tokens that stand for the image, if the model has a `token` for that."""
        if token is None:
            return Sample(arguments)
        start = getattr(self._config, "vision_start_token_id", None)
        ahead = ([] if start is None else [start]) + [token] * self._tokens(arguments)
        return Sample(arguments, ahead + [0] * self._marks(arguments))

    def _marks(self, arguments: Inputs) -> int:
        """About how many tokens of text the processor adds, to mark each tile or the end of each row."""
        if self._tower.model_type == "pixtral":
            return int(arguments["pixel_values"].shape[-2]) // self.step
        return 3 * count_tiles(arguments) if self._config.model_type in _IDEFICS3_TYPES else 0

    def _tokens(self, arguments: Inputs) -> int:
        config = self._config
        if "image_grid_thw" in arguments:
            return int(arguments["image_grid_thw"].prod(1).sum()) // self._merge**2
        if "image_position_ids" in arguments:
            return int(arguments["image_position_ids"].shape[1]) // self._merge**2
        if "aspect_ratio_ids" in arguments:
            return 1
        if getattr(config, "image_grid_pinpoints", None):
            return self._unpadded_tokens(Size(*arguments["image_sizes"][0].tolist()))
        return count_tiles(arguments) * self._tile_tokens(Size(*arguments["pixel_values"].shape[-2:]))

    def _tile_tokens(self, tile: Size) -> int:
        config = self._config
        for name in ("mm_tokens_per_image", "num_query_tokens"):
            if fixed := getattr(config, name, None):
                return int(fixed)
        if config.model_type == "idefics2":
            return int(config.perceiver_config.resampler_n_latents)
        shrink = self._merge * getattr(config, "scale_factor", 1) * getattr(config, "downsample_factor", 1)
        ratio = getattr(config, "downsample_ratio", 1) * getattr(self._tower, "pixel_shuffle_ratio", 1)
        return math.prod(int(side // self._patch * ratio / shrink) for side in tile) + self._class_tokens()

    def _class_tokens(self) -> int:
        strategy = getattr(self._config, "vision_feature_select_strategy", None)
        return int(strategy == "full" and self._tower.model_type == "clip_vision_model")

    def _tiling(self, size: Size) -> tuple[int, int]:
        """The rows and columns of tiles that a model of the LLaVA-NeXT kind pads an image to."""
        from transformers.image_processing_utils import select_best_resolution

        height, width = select_best_resolution(size, self._config.image_grid_pinpoints)
        return math.ceil(height / self._tower.image_size), math.ceil(width / self._tower.image_size)

    def _unpadded_tokens(self, size: Size) -> int:
        """LLaVA-NeXT's tokens: the whole image, and the unpadded rows of its tiles, each with an end mark."""
        from transformers.models.llava_next.modeling_llava_next import unpad_image

        across = self._tower.image_size // self._patch
        padded = floats(1, *(tiles * across for tiles in self._tiling(size)))
        _, rows, columns = unpad_image(padded, size).shape
        if limit := getattr(self._config, "vision_aspect_ratio", None):
            excess = math.sqrt(rows * columns / (int(limit.removeprefix("anyres_max_")) * across**2))
            if excess > 1.1:
                rows, columns = int(rows // excess), int(columns // excess)
        return int(across**2 + self._class_tokens() + rows * (columns + 1))


def count_tiles(arguments: Inputs) -> int:
    return int(math.prod(arguments["pixel_values"].shape[:-3])) if "pixel_values" in arguments else 1
