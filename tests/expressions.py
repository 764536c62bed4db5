"""Hypothesis strategies for mask and score functions, drawn as source text so that failures read well."""

import torch
from hypothesis import strategies as st

TABLE = 11  # Entries of the captured tensors `n` (integers), `f` (bools) and `t` (floats).


def _apply(templates, *arguments):
    return st.builds(str.format, st.sampled_from(templates), *arguments)


_numbers = st.sampled_from([-257, -64, -7, -1, 1, 2, 3, 16, 50, 128, 300])
_leaves = st.sampled_from(["i", "j", "(i - j)", "(j - i)", "(i + b)", "(j + h)"])


def _integer_steps(x):
    with_number = ["({} + {})", "({} * {})", "({} // {})", "({} % {})", "{}.clamp(min={})", "({} & {})"]
    with_other = ["({} + {})", "({} - {})", "({} * {})", "({} ^ {})", "torch.minimum({}, {})"]
    with_other += ["({} // (abs({}) + 1))", "({} % (abs({}) + 1))", "torch.where({0} < 40, {0}, {1})"]
    alone = ["abs({})", "(-{})", "({} >> 3)", "({} << 2)", "(~{})", "{}.int()", "({} > 9).long()"]
    alone += [
        "n[{} % 11]",
        "n[{} // 64 % 11 - 11]",
        "({} * 2**26)",
        "({} / 4).floor().clamp(-999, 999).long()",
    ]
    return _apply(with_number, x, _numbers) | _apply(with_other, x, x) | _apply(alone, x)


def _bool_steps(x):
    pairs = ["({} & {})", "({} | {})", "({} ^ {})", "({} == {})", "torch.where({}, {}, i < j)"]
    return _apply(pairs, x, x) | _apply(["(~{})"], x)


def _float_steps(x):
    alone = ["{}.tanh()", "{}.sigmoid()", "{}.sin()", "(-{})", "F.softplus({})", "F.silu({})", "({} * 0.5)"]
    alone += ["({}.square() + 1).log()", "({}.square() + 1).sqrt()", "{}.tanh().exp()", "{}.detach()"]
    pairs = ["({} + {})", "({} - {})", "({} * {}.tanh())", "({} / ({}.square() + 1))"]
    return _apply(alone, x) | _apply(pairs, x, x) | _apply(["torch.where({}, {}, {})"], _comparisons, x, x)


integers = st.recursive(_leaves, _integer_steps, max_leaves=3)
_comparisons = _apply(
    ["({} < {})", "({} >= {})", "({} == {})", "({} != {})", "f[{} // 32 % 11]"], integers, integers | _numbers
)
masks = st.recursive(_comparisons, _bool_steps, max_leaves=3)
_floats = st.sampled_from(["s", "t[h]"]) | _apply(["t[{} % 11]", "({} % 5).to(s.dtype)"], integers)
scores = _apply(["s + {}", "s * {}.tanh()"], st.recursive(_floats, _float_steps, max_leaves=3))


def function(arguments, source, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    n = torch.randint(-50, 300, (TABLE,), generator=generator).to(device)
    return eval(
        f"lambda {arguments}: {source}", {"torch": torch, "F": torch.nn.functional, "n": n, "f": n > 99}
    )
