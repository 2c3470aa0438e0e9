"""The operators into which ONNX Runtime's optimisers fuse others, in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.models.onnx import arithmetic, windows


def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **options: Any,
) -> Tensor:
    return _activated(_plus(windows.conv(x, weight, bias, **options), addend), activation, activation_params)


def fused_gemm(
    *inputs: Any,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **options: Any,
) -> Tensor:
    parameters = [value for value in (activation_alpha, activation_beta) if value is not None]
    return _activated(arithmetic.gemm(*inputs, **options), activation, parameters)


def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a = a.movedim(0, -2) if transBatchA else a
    b = b.movedim(0, -2) if transBatchB else b

    return alpha * ((a.mT if transA else a) @ (b.mT if transB else b))


def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    """The two outputs in the middle serve only training."""
    total = _plus(x + skip, bias)
    return [arithmetic.layer_norm(total, scale, shift, epsilon=epsilon), None, None, total]


def packed_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """One matrix gives the queries, the keys and the values."""
    projected = _plus(x @ weight, bias)
    query, key, value = projected.split(list(qkv_hidden_sizes or [projected.shape[-1] // 3] * 3), -1)

    return multi_head_attention(query, key, value, num_heads=num_heads, **options)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = 0,
) -> Tensor:
    if bias is not None:
        biases = bias.split([query.shape[-1], key.shape[-1], value.shape[-1]])
        query, key, value = query + biases[0], key + biases[1], value + biases[2]

    return arithmetic.attention(
        query, key, value, scale=scale, q_num_heads=num_heads, is_causal=unidirectional
    )


def _plus(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + addend


def _activated(x: Tensor, name: str | None, parameters: Sequence[float]) -> Tensor:
    if name is None:
        return x

    keywords = ("min", "max") if name == "Clip" else ("alpha", "beta")
    return arithmetic.OPERATORS[name](x, **dict(zip(keywords, parameters, strict=False)))


# In the domain com.microsoft, where Attention is not the standard operator of that name.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": packed_attention,
    "BiasGelu": lambda x, bias: F.gelu(x + bias),
    "FastGelu": lambda x, bias=None: F.gelu(_plus(x, bias), approximate="tanh"),
    "FusedConv": fused_conv,
    "FusedGemm": fused_gemm,
    "FusedMatMul": fused_matmul,
    "MultiHeadAttention": multi_head_attention,
    "QuickGelu": lambda x, alpha=1.702: x * torch.sigmoid(alpha * x),
    "SkipLayerNormalization": skip_layer_norm,
}
