"""The fast path on NVIDIA GPUs: half precision, fused layers, CUDA graphs and batches."""
