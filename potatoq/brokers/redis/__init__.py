"""Redis as the broker. `lua/layout.lua` is the map of its keys."""
