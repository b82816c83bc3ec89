"""The test files that run on a GPU. Both tests/cuda/test_ops.py and scripts/gpu_check.py read this."""

# The CPU's own tests, which run again with NKERN_TEST_DEVICE=cuda. The longest are first.
VOCABULARY = "functions/test_vocabulary"
OPS = [
    *("codegen/test_kernels", "codegen/test_scalar_ops", "gradients/test_kernels", "nn/test_nn"),
    *("test_random_programs", "gradients/test_interface"),
    *("runtime/test_bad_input", "runtime/test_jit", "runtime/test_launching", "runtime/test_tensors"),
]
ON_RANKS = ["test_random_programs", "runtime/test_tensors"]
SEEDS = {"NKERN_TEST_SEEDS": "0:16"}
SEEDS_ON_RANKS = {"NKERN_TEST_SEEDS": "100:104"}

# The other files with tests of "cuda" that need a GPU or the interpreter, and the -k that selects those.
OWN = {
    "cuda/test_examples": "",
    "cuda/test_special_values": "",
    "cuda/test_driver": "",
    "files/test_gpu": "",
    "extending/test_ops": "gpu",
    "test_random_numbers": "gpu",
}
