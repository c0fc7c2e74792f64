"""`potatoq doctor`: `reading` fills in `facts`, `rules` judge them, and `report` words the findings."""
