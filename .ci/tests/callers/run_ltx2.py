"""diffusers' LTX-2 diffusion decoder, which asks `kernels` for shi-labs/natten."""

from diffusers import LTX2VideoDiffusionDecoderModel
from diffusers.models.autoencoders.ltx2_diffusion_decoder import LTX2VideoVaeNeighborhoodNattenProcessor
from judge import compare, plain_na

# The published windows and head dim, with less upsampling: the last grid is 11 x 14 x 14.
model = LTX2VideoDiffusionDecoderModel(
    latent_channels=8,
    patch_size=1,
    decoder_stage_channels=(128, 128, 64, 64, 64),
    decoder_stage_depths=(1, 1, 1, 1, 1),
    decoder_upsample_strides=((1, 1, 1), (2, 1, 1), (1, 1, 1), (1, 2, 2)),
    decoder_upsample_channel_reductions=(1, 2, 1, 1),
    decoder_t_emb_dim=16,
    spatial_compression_ratio=2,
    temporal_compression_ratio=2,
)
processor = LTX2VideoVaeNeighborhoodNattenProcessor()
model.set_attn_processor(processor)
compare(model, lambda x: model.decode(x).sample, (1, 8, 6, 7, 7), [processor], _na3d=plain_na)
