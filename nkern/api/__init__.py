"""The public functions that need the runtime. `nkern.infer.functions` has those that only add ops to a graph."""
