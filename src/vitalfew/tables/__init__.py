"""Reading tables of past runs, in the formats that people and programs save."""
