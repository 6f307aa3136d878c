"""Everything between ranks: groups, identity, the rank check and the collectives."""
