"""`--update`: makes an output match a changed input, and runs only the rows that have no answer yet.

1. `spool` copies the prepared input to disk, with a hash of each row.
2. `matching` pairs those hashes with the stored ones, and the rows with no match are run.
3. `matching` runs again, and each row is written beside its stored answer, into a new output.
4. `write.staging` swaps the new output in.
"""
