"""Where a tensor lies: symbols, placements, SBP, specs, and the traffic between layouts."""
