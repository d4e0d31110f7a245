"""sparsetile as an attention implementation and a paged cache of Hugging Face's transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from sparsetile.transformers._attention import attention_forward
from sparsetile.transformers._cache import Cache
from sparsetile.transformers._mask import Mask

__all__ = ["Cache", "register"]


def register() -> None:
    """Makes `attn_implementation="sparsetile"` work. Calling it again changes nothing."""
    AttentionInterface.register("sparsetile", attention_forward)
    AttentionMaskInterface.register("sparsetile", Mask.describe)
