"""From a job to one rank's plan: boxing, lowering, fusion and buffers. Nothing here runs anything."""
