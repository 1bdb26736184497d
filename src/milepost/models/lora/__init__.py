"""Low-rank adapters (Hu et al., 2021): their layers, their files, and their sum with the base."""
