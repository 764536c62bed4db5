"""The suites. A case named after a model has the heads and head size of that model's attention."""

from polyhead.bench.case import Case, parse

_QUICK = [
    ("BERT-base", "8,12,128,64"),
    ("ViT-B/16", "8,12,197,64"),
    ("Whisper-base encoder", "1,8,1500,64"),
    ("GPT-2", "1,12,1024,64,causal"),
    ("SmolLM2-135M", "1,9/3,2048,64,causal"),
    ("Llama-3-8B", "1,32/8,1024,128,causal"),
    ("Llama-3-8B decoding", "1,32/8,1x8192,128,cold"),
    ("SmolLM2-135M decoding", "1,9/3,1x4096,64"),
    ("GPT-2 training", "1,12,1024,64,causal,train"),
]

_PREFILL = [
    ("all-MiniLM-L6", "16,12,128,32"),
    ("bge-small", "4,12,512,32"),
    ("BERT-base", "8,12,128,64"),
    ("BERT-large", "2,16,512,64"),
    ("ModernBERT-base", "1,12,4096,64"),
    ("ViT-B/16", "8,12,197,64"),
    ("ViT-H/14", "2,16,257,80"),
    ("CLIP ViT-L/14-336", "1,16,577,64"),
    ("SigLIP-so400m", "1,16,729,72"),
    ("DINOv2-base", "1,12,1370,64"),
    ("Whisper-base encoder", "1,8,1500,64"),
    ("Whisper-small cross", "1,12,224x1500,64"),
    ("Stable Diffusion 1.5", "1,8,4096,40"),
    ("DiT-XL/2", "2,16,1024,72"),
    ("GPT-2", "1,12,1024,64,causal"),
    ("SmolLM2-135M", "1,9/3,4096,64,causal"),
    ("SmolLM2-135M", "1,9/3,8192,64,causal"),
    ("Qwen2.5-0.5B", "1,14/2,2048,64,causal"),
    ("Llama-3.2-1B", "1,32/8,512x4096,64,causal"),
    ("Phi-2", "1,32,512,80,causal"),
    ("Phi-3-mini", "1,32,1024,96,causal"),
    ("Llama-2-7B", "1,32,333,128,causal"),
    ("Llama-3-8B", "1,32/8,128,128,causal"),
    ("Llama-3-8B", "1,32/8,2048,128,causal"),
    ("Gemma-2B", "1,8/1,2048,256,causal"),
    ("Gemma-3-1B", "1,4/1,4096,256,causal"),
]

_DECODE = [
    ("Llama-3-8B", "1,32/8,1x8192,128"),
    ("Llama-3-8B", "1,32/8,1x8192,128,cold"),
    ("Llama-3-8B", "4,32/8,1x8192,128,cold"),
    ("Llama-3-8B", "1,32/8,2x8192,128,causal"),
    ("Llama-3-8B", "1,32/8,4x8192,128,causal"),
    ("Llama-3-8B", "1,32/8,16x8192,128,causal"),
    ("Llama-3-70B", "1,64/8,1x8192,128,cold"),
    ("Llama-3.2-1B", "1,32/8,1x8192,64,cold"),
    ("Qwen2.5-7B", "1,28/4,1x8192,128,cold"),
    ("Qwen2.5-7B", "1,28/4,8x8192,128,causal"),
    ("Qwen3-0.6B", "1,16/8,1x8192,128,cold"),
    ("SmolLM2-135M", "1,9/3,1x8192,64"),
    ("SmolLM2-135M", "1,9/3,1x8192,64,cold"),
    ("Gemma-3-1B", "1,4/1,1x8192,256,cold"),
]

_SMALL = [
    ("all-MiniLM-L6", "1,12,64,32"),
    ("BERT-tiny", "1,2,64,64"),
    ("BERT-base", "1,12,64,64"),
    ("BERT-base", "1,12,128,64"),
    ("CLIP text", "1,8,77,64,causal"),
    ("DeiT-tiny", "1,3,197,64"),
    ("GPT-2", "1,12,64,64,causal"),
    ("SmolLM2-135M", "1,9/3,64,64,causal"),
    ("SmolLM2-135M", "1,9/3,256,64,causal"),
    ("Llama-3-8B", "1,32/8,64,128,causal"),
    ("GPT-2", "1,12,1x64,64"),
    ("GPT-2", "1,12,1x512,64"),
    ("SmolLM2-135M", "1,9/3,1x64,64"),
    ("SmolLM2-135M", "1,9/3,1x256,64"),
    ("SmolLM2-135M", "1,9/3,1x1024,64"),
    ("Llama-3-8B", "1,32/8,1x64,128"),
    ("Llama-3-8B", "1,32/8,4x256,128,causal"),
    ("Whisper-tiny cross", "1,6,1x1500,64"),
]

_TRAIN = [
    ("BERT-base", "2,12,512,64,train"),
    ("Whisper-base encoder", "1,8,1500,64,train"),
    ("T5-small", "1,8,4096,64,train"),
    ("GPT-2", "2,12,512,64,causal,train"),
    ("GPT-2", "1,12,1024,64,causal,train"),
    ("Qwen3-0.6B", "1,16/8,2048,128,causal,train"),
    ("SmolLM2-135M", "1,9/3,4096,64,causal,train"),
    ("Gemma-3-1B", "1,4/1,2048,256,causal,train"),
]

_TRAIN_EXTRAS = [
    ("BERT-base", "2,12,512,64"),
    ("GPT-2", "1,12,1024,64,causal"),
    ("T5-small", "1,8,2048,64"),
    ("T5-small decoder", "1,8,4096,64,causal"),
]

_VARIANTS = [
    ("sliding window", "1,8,4096,64,window=512"),
    ("packed documents", "1,8,4096,64,documents"),
    ("ALiBi", "1,8,4096,64,alibi"),
    ("soft cap", "1,8,4096,64,softcap"),
]


def _cases(rows: list[tuple[str, str]], suffix: str = "") -> list[Case]:
    return [parse(spec + suffix, name) for name, spec in rows]


# Each suite is one or more tables, and each table has its own geometric means.
SUITES: dict[str, dict[str, list[Case]]] = {
    "quick": {"quick": _cases(_QUICK)},
    "prefill": {"prefill": _cases(_PREFILL)},
    "decode": {"decode": _cases(_DECODE)},
    "small": {"small": _cases(_SMALL)},
    "train": {
        "train": _cases(_TRAIN),
        "train with dropout": _cases(_TRAIN_EXTRAS, ",dropout"),
        "train with a learned bias": _cases(_TRAIN_EXTRAS, ",bias"),
    },
    "variants": {"variants": _cases(_VARIANTS)},
}
