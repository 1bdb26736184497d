"""PickScore (Kirstain et al., 2023), a CLIP that was trained on people's preferences. Importing loads it."""

from milepost.diffusion.rewards.clip import ClipScorer

reward = ClipScorer("yuvalkirstain/PickScore_v1")
