"""How a `ResidentCache` ranks pages, which both backends must do alike."""

# Pages are ranked by their share of the attention, in steps of 2%, down to 2^-32 of it.
RANKS = 1024
RANKS_PER_OCTAVE = 32
