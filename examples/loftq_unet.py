"""LoftQ LoRA on a diffusion UNet's attention and convolutions, saved for stock diffusers.

The images here are random latents, to keep the example short. Put your own in `batch`.
"""

import argparse
from pathlib import Path

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel

import nibbletune as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("unet", help="a folder or Hub name that holds a UNet2DConditionModel")
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

torch.manual_seed(0)
unet = UNet2DConditionModel.from_pretrained(args.unet)
config = nt.LoraConfig(
    r=8,
    lora_alpha=16,
    target_modules=["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2"],
    init_lora_weights="loftq",
    loftq_config=nt.LoftQConfig(loftq_bits=4, loftq_iter=2),
)
unet = nt.get_peft_model(unet, config).train()
unet.print_trainable_parameters()

side = unet.config.sample_size
batch = torch.randn(2, unet.config.in_channels, side, side)
prompts = torch.randn(2, 7, unet.config.cross_attention_dim)
noise, times = torch.randn_like(batch), torch.tensor([200, 700])
noisy = DDPMScheduler().add_noise(batch, noise, times)
optimizer = torch.optim.AdamW([p for p in unet.parameters() if p.requires_grad], lr=1e-3)
for step in range(args.steps):
    loss = torch.nn.functional.mse_loss(unet(noisy, times, prompts).sample, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.4f}")

# A pipeline takes the first folder in load_lora_weights. It is right only on the second, since a
# LoftQ adapter makes up for its own base's rounding.
unet.save_pretrained(args.out / "lora")
nt.dequantize_model(unet.unload()).save_pretrained(args.out / "unet")
