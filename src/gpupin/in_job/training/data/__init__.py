"""How a batch is divided among the ranks, and how a rank loads its share."""
