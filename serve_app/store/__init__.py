"""Each owner's records, with a time limit and a size cap, for stored responses."""
