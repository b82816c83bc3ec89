"""LLVM IR for any target: typed values, control flow and the scalar ops."""
