"""Models that no builder of sbp's is asked for: each tiny, and at its full size.

A row takes whether it is to be full, and the samples. It gives the model and its inputs.
"""

import diffusers
import torch
import transformers as hf

TINY = dict(vocab_size=96, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
TINY |= dict(num_attention_heads=4)
GROUPED = TINY | dict(num_attention_heads=8, num_key_value_heads=2)
IDS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=1)


def text(config, samples, length, padded=False):
    ids = torch.randint(2, config.vocab_size - 2, (samples, length))
    labels = ids.clone()
    labels[0, 2:] = -100
    inputs = {"input_ids": ids, "labels": labels}
    if padded:
        lengths = torch.randint(length // 2, length + 1, (samples, 1))
        inputs["attention_mask"] = (torch.arange(length) < lengths).long()
    return inputs


def causal(kind, tiny, whole, padded=False):
    def make(full, samples):
        config = hf.AutoConfig.for_model(kind, **(whole if full else tiny))
        model = hf.AutoModelForCausalLM.from_config(config)
        return model, text(config, samples, 4096 if full else 12, padded and not full)

    return make


def modernbert(full, samples):
    sizes = {} if full else TINY | IDS | dict(cls_token_id=1, sep_token_id=1, local_attention=4)
    config = hf.ModernBertConfig(**sizes)
    return hf.ModernBertForMaskedLM(config), text(config, samples, 2048 if full else 12, True)


def whisper(full, samples):
    width, layers, heads, bins, frames = (1280, 32, 20, 128, 1500) if full else (32, 1, 4, 5, 7)
    sizes = dict(d_model=width, num_mel_bins=bins, max_source_positions=frames)
    for stack in "encoder", "decoder":
        sizes |= {f"{stack}_layers": layers, f"{stack}_attention_heads": heads}
        sizes |= {f"{stack}_ffn_dim": 4 * width}
    if not full:
        sizes |= IDS | dict(vocab_size=53, decoder_start_token_id=1, max_target_positions=12)
    config = hf.WhisperConfig(**sizes)
    labels = text(config, samples, 448 if full else 6)["labels"]
    inputs = {"input_features": torch.randn(samples, bins, 2 * frames), "labels": labels}
    return hf.WhisperForConditionalGeneration(config), inputs


def vit(full, samples):
    sizes = (
        dict(num_labels=1000) if full else TINY | dict(image_size=12, patch_size=4, num_labels=7)
    )
    config = hf.ViTConfig(**sizes)
    images = torch.randn(samples, 3, config.image_size, config.image_size)
    inputs = {"pixel_values": images, "labels": torch.randint(7, (samples,))}
    return hf.ViTForImageClassification(config), inputs


def llava(full, samples):
    config = hf.LlavaConfig()
    if not full:
        vision = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2)
        vision |= dict(num_attention_heads=2, image_size=8, patch_size=4)
        config = hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**vision),
            text_config=hf.LlamaConfig(**TINY | dict(num_hidden_layers=1)),
            image_token_index=95,
        )
    side = config.vision_config.image_size
    inputs = text(config.text_config, samples, 2048 if full else 12)
    patches = (side // config.vision_config.patch_size) ** 2
    inputs["input_ids"][:, 1 : 1 + patches] = config.image_token_index
    inputs["pixel_values"] = torch.randn(samples, 3, side, side)
    return hf.LlavaForConditionalGeneration(config), inputs


def dit(full, samples):
    """It computes no loss."""
    tiny = dict(num_attention_heads=4, attention_head_dim=8, num_layers=2, sample_size=6)
    model = diffusers.DiTTransformer2DModel(**{} if full else tiny)
    side = model.config.sample_size
    return model, {
        "hidden_states": torch.randn(samples, 4, side, side),
        "timestep": torch.randint(1000, (samples,)),
        "class_labels": torch.randint(1000, (samples,)),
    }


QWEN3_8B = dict(hidden_size=4096, intermediate_size=12288, num_hidden_layers=36)
QWEN3_8B |= dict(num_attention_heads=32, num_key_value_heads=8, head_dim=128)
GEMMA3_12B = dict(hidden_size=3840, intermediate_size=15360, num_hidden_layers=48)
GEMMA3_12B |= dict(num_attention_heads=16, num_key_value_heads=8, sliding_window=1024)
WINDOWS = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"], head_dim=8)
LATENT = dict(q_lora_rank=12, kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=6)
LATENT |= dict(num_key_value_heads=4, first_k_dense_replace=1, moe_intermediate_size=12)
LATENT |= dict(n_routed_experts=8, n_group=2, topk_group=1, num_experts_per_tok=2)
LLAMA_8B = dict(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)

MODELS = {
    "qwen3": causal("qwen3", GROUPED | dict(head_dim=4), QWEN3_8B),
    "gemma3": causal("gemma3_text", GROUPED | WINDOWS, GEMMA3_12B, padded=True),
    "mixtral": causal("mixtral", GROUPED | dict(num_local_experts=4), {}),
    "deepseek_v3": causal("deepseek_v3", TINY | LATENT, {}),
    "modernbert": modernbert,
    "whisper": whisper,
    "vit": vit,
    "llava": llava,
    "dit": dit,
}


def gemma3_with_images(_, samples):
    """Its mask is made with torch.vmap."""
    vision = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1)
    vision |= dict(num_attention_heads=2, image_size=16, patch_size=4)
    parts = dict(text_config=GROUPED | WINDOWS, vision_config=vision)
    config = hf.Gemma3Config(**parts, mm_tokens_per_image=4, image_token_index=95)
    inputs = text(config.text_config, samples, 12)
    inputs["input_ids"][:, 1:5] = 95
    inputs["token_type_ids"] = (inputs["input_ids"] == 95).long()
    inputs["pixel_values"] = torch.randn(samples, 3, 16, 16)
    return hf.Gemma3ForConditionalGeneration(config), inputs


def unet(_, samples):
    blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), layers_per_block=1)
    blocks |= dict(up_block_types=("AttnUpBlock2D", "UpBlock2D"), block_out_channels=(8, 16))
    inputs = {"sample": torch.randn(samples, 3, 8, 8), "timestep": torch.randint(100, (samples,))}
    return diffusers.UNet2DModel(sample_size=8, norm_num_groups=2, **blocks), inputs


def clip(_, samples):
    """Its loss compares the samples with each other."""
    parts = dict(text_config=TINY | dict(eos_token_id=2), projection_dim=8)
    config = hf.CLIPConfig(vision_config=TINY | dict(image_size=8, patch_size=4), **parts)
    inputs = {"input_ids": torch.randint(90, (samples, 7)), "return_loss": True}
    return hf.CLIPModel(config), inputs | {"pixel_values": torch.randn(samples, 3, 8, 8)}


EXPERTS = GROUPED | IDS | dict(num_local_experts=4, num_experts_per_tok=2, head_dim=8)
OTHERS = {  # only tiny
    "gpt_oss": causal("gpt_oss", EXPERTS | dict(sliding_window=4), {}, padded=True),
    "llama4": causal("llama4_text", EXPERTS | dict(intermediate_size_mlp=48), {}),
    "bloom": causal("bloom", dict(vocab_size=96, hidden_size=32, n_layer=1, n_head=4), {}),
    "unet": unet,
    "clip": clip,
    "gemma3_with_images": gemma3_with_images,
    "mamba": causal("mamba", dict(vocab_size=96, hidden_size=16, num_hidden_layers=1), {}),
    "balanced": causal("mixtral", EXPERTS | dict(output_router_logits=True), {}, padded=True),
}
llama = causal("llama", GROUPED | dict(pad_token_id=3), LLAMA_8B, padded=True)


def tiny(make, samples=8):
    torch.manual_seed(1)
    model, inputs = make(False, samples)
    with torch.no_grad():  # so that no gain is 1, and no bias 0
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.train(), inputs


def on_meta(make, samples):
    with torch.device("meta"):
        model, inputs = make(True, samples)
    return model.train(), inputs
