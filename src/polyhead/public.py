"""The names at the top of the package. Importing them also defines the operators of exported programs."""

from polyhead import masks as masks
from polyhead import scores as scores
from polyhead.cache.kv_cache import KVCache as KVCache
from polyhead.cache.pool import CacheFullError as CacheFullError
from polyhead.explanation import Explanation as Explanation
from polyhead.explanation import explain as explain
from polyhead.fallback import FallbackWarning as FallbackWarning
from polyhead.functional import attention as attention
from polyhead.functional import attention_with_lse as attention_with_lse
from polyhead.linear import linear_attention as linear_attention
from polyhead.maps import weights as weights
from polyhead.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
