"""Rules for the layers whose blocks stay in the graph: reads, coarsenings and stores."""
