"""How one checkpoint of a run is stored: as a file, or as a folder of shards."""
