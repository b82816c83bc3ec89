"""MindSpore's composite graphs, and its estimate of what several kernels gain from one launch."""
