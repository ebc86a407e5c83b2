"""The fast path: on NVIDIA GPUs, the host's networks run on fused layers and are replayed as CUDA graphs."""
