"""Makes a tiny pipeline of Stable Diffusion 3's design, and trains it on careless drawings of shapes."""

import tempfile
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from task import SIDE_PX, SUBJECTS, careless_drawings, prompt_of
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import milepost

HERE = Path(__file__).parent
TEXT_WIDTH, WIDTH, LATENT_CHANNELS, SHRINKAGE = 32, 96, 8, 4
VAE_STEPS = 700


def pretrained(folder=HERE.parent / "runs" / "shapes-model"):
    """It trains only once. If it is interrupted, it resumes."""
    untrained, run = folder / "untrained", folder / "sft"
    if not untrained.exists():
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        diffusers.logging.set_verbosity_error()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            new_pipeline().save_pretrained(Path(scratch, "pipeline"))
            Path(scratch, "pipeline").rename(untrained)
    if not (run / "final").exists():
        milepost.train(HERE / "sft.toml", [f"model.path={untrained}", f"run.dir={run}"])
    return run / "final"


def new_pipeline():
    torch.manual_seed(0)
    tokenizer = word_tokenizer()
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=SIDE_PX // SHRINKAGE,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        num_layers=3,
        num_attention_heads=3,
        attention_head_dim=WIDTH // 3,
        joint_attention_dim=2 * TEXT_WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=2 * TEXT_WIDTH,
        pos_embed_max_size=SIDE_PX // SHRINKAGE // 2,
        qk_norm="rms_norm",
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    encoders = random_encoder(tokenizer), tokenizer, random_encoder(tokenizer), tokenizer
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, trained_vae(), *encoders, None, None)


def word_tokenizer():
    words = ["<unknown>", "<end>", *sorted({word for own in SUBJECTS for word in prompt_of(*own).split()})]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>", model_max_length=7
    )


def random_encoder(tokenizer):
    """It need not be trained to tell so few words apart."""
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "projection_dim"], TEXT_WIDTH)
    config = transformers.CLIPTextConfig(
        **sizes, vocab_size=len(tokenizer), num_hidden_layers=1, bos_token_id=None, eos_token_id=1
    )
    encoder = transformers.CLIPTextModelWithProjection(config)
    torch.nn.init.normal_(encoder.get_input_embeddings().weight)
    return encoder


def trained_vae():
    print("Training a VAE on drawings of shapes.", flush=True)
    images = torch.tensor(np.array([row["image"] for row in careless_drawings()])).movedim(-1, 1) / 127.5 - 1
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[8, 16, 16],
        latent_channels=LATENT_CHANNELS,
        norm_num_groups=1,
        mid_block_add_attention=False,
    )
    optimizer = torch.optim.Adam(vae.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, VAE_STEPS, pct_start=0.1)
    for _ in range(VAE_STEPS):
        batch = images[torch.randint(len(images), [16])]
        latents = vae.encode(batch).latent_dist.mode()
        # With noise, so that the decoder forgives the transformer's small errors.
        decoded = vae.decode(latents + 0.2 * latents.std() * torch.randn_like(latents)).sample
        optimizer.zero_grad()
        torch.nn.functional.smooth_l1_loss(decoded, batch, beta=0.2).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        latents = vae.encode(images[:256]).latent_dist.mode()
    vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
    return vae
