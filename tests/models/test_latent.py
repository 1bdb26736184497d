import torch

from milepost.models import Pretrained
from tests.support.models import save_model


def test_glm_5s_latents_are_normed_with_its_configs_epsilon(tmp_path):
    blueprint = Pretrained(str(save_model(tmp_path, "glm_moe_dsa"))).architecture.blueprint
    attention = blueprint.build(torch.float32).model.layers[1].self_attn
    for norm in (attention.q_a_layernorm, attention.kv_a_layernorm):
        small = torch.full_like(norm.weight, 1e-3)
        torch.testing.assert_close(norm(small), small / (1e-6 + 1e-5) ** 0.5)
