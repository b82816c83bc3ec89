"""The test files that run on a GPU. Both tests/backends/cuda/test_ops.py and scripts/gpu_check.py read this."""

# The CPU's own tests, which run again with NKERN_TEST_DEVICE=cuda. The longest are first.
VOCABULARY = "infer/functions/test_vocabulary"
OPS = [
    *("backends/test_kernels", "backends/test_scalar_ops", "infer/transforms/test_kernels", "infer/functions/test_nn"),
    *("runtime/test_random_programs", "api/test_random_scans", "infer/transforms/test_interface"),
    *("runtime/test_bad_input", "runtime/test_jit", "infer/builder/test_launching", "runtime/test_tensors"),
]
# These run again too, but the quick run leaves them out.
FEATURES = [
    *("api/test_control_flow", "runtime/test_masked", "api/test_random_loops", "infer/transforms/test_vmap"),
    *("infer/transforms/test_jacobians", "infer/transforms/test_transformed_loops", "runtime/test_work_arrays"),
    *("api/test_random_draws", "runtime/test_known_values", "runtime/test_positions", "runtime/test_needed_numbers"),
]
ON_RANKS = ["runtime/test_random_programs", "api/test_random_scans", "runtime/test_tensors"]
SEEDS = {"NKERN_TEST_SEEDS": "0:16"}
SEEDS_ON_RANKS = {"NKERN_TEST_SEEDS": "100:104"}

# The other files with tests of "cuda" that need a GPU or the interpreter, and the -k that selects those.
OWN = {
    "backends/cuda/test_schedules": "",
    "backends/cuda/test_attention": "",
    "backends/cuda/test_examples": "",
    "backends/cuda/test_special_values": "",
    "backends/cuda/test_driver": "",
    "backends/cuda/test_eager_calls": "",
    "backends/cuda/test_graphs": "",
    "backends/cuda/test_late_checks": "",
    **{f"backends/cuda/users/test_{name}": "" for name in ("ops", "grids", "errors", "cache", "pasted", "brackets")},
    "backends/cuda/test_other_streams": "",
    "backends/cuda/test_calibration": "",
    "backends/cuda/test_matmul": "",
    "io/test_gpu": "",
    "api/test_ops": "gpu",
    "infer/functions/test_random_numbers": "gpu",
}
