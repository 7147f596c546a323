"""Converting state dicts: transformers' SegFormer and DINOv2 to timm, and the EndoCaver authors' to `EndoCaver`.

Files on the hub have the keys of transformers 4. Version 5 renames them in memory, so both spellings are read.
"""

import re

import torch
from torch import Tensor

StateDict = dict[str, Tensor]

ATTENTION = (
    (r"attention\.(?:self\.|attention\.)?(q|k|v)(?:uery|ey|alue|_proj)\.", r"attn.\1."),
    (r"attention\.(?:output\.dense|o_proj)\.", "attn.proj."),
)
SEGFORMER = (
    (r"^segformer\.", ""),
    (r"^(?:encoder\.patch_embeddings\.(\d)|stages\.(\d)\.patch_embeddings)\.", r"stages.\1\2.downsample."),
    (r"^stages\.0\.downsample\.", "patch_embed."),
    (r"^encoder\.block\.(\d)\.", r"stages.\1.blocks."),
    (r"^encoder\.layer_norm\.(\d)\.", r"stages.\1.norm."),
    (r"attention\.(?:self\.sr|sequence_reduction\.sequence_reduction)\.", "attn.sr."),
    (r"attention\.(?:self|sequence_reduction)\.layer_norm\.", "attn.norm."),
    (r"layer_norm_1|layernorm_before", "norm1"),
    (r"layer_norm_2|layernorm_after", "norm2"),
    (r"layer_norm", "norm"),
    (r"mlp\.dense", "mlp.fc"),
    (r"dwconv\.dwconv", "dwconv"),
    *ATTENTION,
)
DINOV2 = (
    (r"^(?:dinov2\.)?(?:embeddings\.)?", ""),
    (r"^position_embeddings", "pos_embed"),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"^layernorm", "norm"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    *ATTENTION,
)
ENDOCAVER_MODULES = (
    (r"^global_attention_fusion\.proj_layers\.", "gam.gather."),
    (r"^global_attention_fusion\.unified_layers\.", "gam.gates."),
    (r"^global_attention_fusion\.", "gam."),
    # The authors' stages run from coarse to fine; DSA's steps here are indexed from fine to coarse.
    *((rf"^decoder_seg\.stem\.{stage}\.0\.", f"segmentation.step1.{2 - stage}.") for stage in range(3)),
    *((rf"^decoder_seg\.stem\.{stage}\.3\.", f"segmentation.step2.{2 - stage}.") for stage in range(3)),
    (r"^decoder_seg\.stem\.(\d)\.1\.", r"segmentation.stages.\1.0."),
    (r"^decoder_seg\.stem\.(\d)\.2\.", r"segmentation.stages.\1.1."),
    (r"^decoder_seg\.attention_experssion\.", "segmentation.final.reduce."),  # their spelling
    (r"^decoder_seg\.cross_attn_future\.", "segmentation.final.align."),
    (r"^decoder_seg\.", "segmentation."),
    (r"^decoder_deblur\.stem\.", "deblurring.stages."),
    (r"^decoder_deblur\.", "deblurring."),
    *((rf"\.trunk\.{index // 2}\.{index % 2}\.", f".tail.{index}.") for index in range(4)),
    (r"\.final_conv\.", ".head."),
)
ENDOCAVER_LAYERS = (
    # Their `conv` is a flat list: an upsampling block, or the three convolutions of an inverted residual.
    (r"(stages\.\d\.0|tail\.[13])\.conv\.", r"\1."),
    *((rf"\.conv\.{index}\.", f".branch.{index // 3}.{index % 3}.") for index in range(8)),
    (r"\.conv1\.", ".local.0."),
    (r"\.conv2\.", ".local.1."),
    (r"\.conv3\.", ".project."),
    (r"\.conv4\.", ".fuse."),
    (r"\.transformer\.(layers\.\d)\.0\.norm\.", r".\1.attention.0."),
    (r"\.transformer\.(layers\.\d)\.0\.to_qkv\.", r".\1.attention.1.qkv."),
    (r"\.transformer\.(layers\.\d)\.0\.to_out\.0\.", r".\1.attention.1.output."),
    (r"\.transformer\.(layers\.\d)\.1\.net\.4\.", r".\1.mlp.3."),
    (r"\.transformer\.(layers\.\d)\.1\.net\.", r".\1.mlp."),
    (r"\.attn\.in_proj_", ".attention.qkv."),
    (r"\.attn\.out_proj\.", ".attention.output."),
    (r"\.proj\.", ".output."),
)


def convert_endocaver_keys(weights: StateDict) -> StateDict:
    """Convert the authors' state dict to that of `EndoCaver`, without its unused ImageNet classifier."""
    encoder = {key.removeprefix("encoder."): weights[key] for key in weights if key.startswith("encoder.segformer.")}
    converted = {f"encoder.{key.replace('stages.', 'stages_')}": value for key, value in to_timm_keys(encoder).items()}
    decoders = {key: weights[key] for key in weights if not re.match(r"encoder\.(segformer|classifier)\.", key)}
    for key, tensor in _rename_keys(decoders, (*ENDOCAVER_MODULES, *ENDOCAVER_LAYERS)).items():
        if ".qkv." in key:
            for name, part in zip(("query", "key", "value"), tensor.tensor_split(3), strict=True):
                converted[key.replace("qkv", name)] = part
        else:
            converted[key] = tensor
    return converted


def to_timm_keys(weights: StateDict) -> StateDict:
    """Convert a SegFormer or DINOv2 state dict of transformers. Any other is returned unchanged."""
    if any(key.endswith("embeddings.position_embeddings") for key in weights):
        return _concatenate_projections(_rename_keys(weights, DINOV2), "qkv")
    if any(re.search(r"patch_embeddings\.(0\.)?proj\.", key) for key in weights):
        return _concatenate_projections(_rename_keys(weights, SEGFORMER), "kv")
    return weights


def _rename_keys(weights: StateDict, rules: tuple[tuple[str, str], ...]) -> StateDict:
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, key): tensor for key, tensor in weights.items()}
    return weights


def _concatenate_projections(weights: StateDict, projections: str) -> StateDict:
    """timm keeps these attention projections in one matrix."""
    for key in [key for key in weights if ".attn.v." in key]:
        parts = [weights.pop(key.replace(".attn.v.", f".attn.{projection}.")) for projection in projections]
        weights[key.replace(".attn.v.", f".attn.{projections}.")] = torch.cat(parts)
    return weights
