"""Plans the training of a 70-billion-parameter Llama on 1,024 GPUs, from shapes alone. It needs no MPI and no GPU.

    python examples/llama_70b.py

What it prints is the cost model's prediction for a cluster that is only described. Nothing is run.
"""

import argparse
import functools
import time

import llama
import numpy as np
import plans

import nkern as nk

CONFIG = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
    "recompute": True,
}
# Eight H100s to a machine, joined by NVLink, and each with 400 Gbit/s to the others.
CLUSTER = nk.infer.Cluster(ranks_per_machine=8, link=3e11, network=4.5e10, latency=2e-5, network_latency=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description="Predict the memory, traffic and step time of a large training job.")
    parser.add_argument("--machines", type=int, default=128)
    parser.add_argument("--layers", type=int, default=CONFIG["num_hidden_layers"])
    parser.add_argument("--batch", type=int, default=1024, help="the sequences in a step")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--memory", type=float, default=72, help="the GiB that tensors may take on each GPU")
    options = parser.parse_args()

    start, config = time.perf_counter(), {**CONFIG, "num_hidden_layers": options.layers}
    mesh = nk.Placement("cuda", np.arange(options.machines * 8).reshape(-1, 8))
    weights, optimizer = llama.described(config, mesh), nk.optim.AdamW()
    ids = nk.infer.TensorSpec.create((options.batch, options.length), nk.int64, mesh)
    limit, model = options.memory * 2**30, functools.partial(llama.forward, config)
    step = plans.training_step(model, optimizer, 1, 1.0, nk.bfloat16, auto=True, memory_limit=limit, cluster=CLUSTER)
    arguments = (weights, optimizer.init(weights), ids, ids)
    try:
        plan, (chosen, state, *_) = step.explain(*arguments), step.layouts(*arguments)
    except nk.Error as error:
        raise SystemExit(f"{parser.prog}: {error}") from None

    count = sum(w.size for w in llama.stored(config, weights).values())
    print(f"{count / 1e9:.1f} billion parameters on a mesh of {options.machines} machines x 8 GPUs, in bfloat16")
    middle = options.layers // 2
    layers = [{"tokens": tree["tokens"], **tree["blocks"][middle]} for tree in (chosen, state["mean"])]
    for name, w in layers[0].items():
        print(f"{name:8}{w.sbp!s:14} and its moments {layers[1][name].sbp}")
    print(plan.summary())
    print(f"That would be {ids.size / plan.seconds:,.0f} tokens/s. Planning took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
